"""Spark ML building blocks: parameters, persistence, evaluators, class weights and focal loss UDFs."""
