"""Focal loss, class weights and the objective of a linear model, with no PySpark import."""
