"""Spark ML parameters that are declared once, and appear as snake_case keywords in the signature and the docstring."""

import inspect
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, dataclass_transform, get_args

from pyspark.ml.param import Param, Params

from imbal_spark.errors import ImbalSparkError, create_unknown_name_error
from imbal_spark.signatures import insert_param_docs

Value = TypeVar("Value")
FittedModel = TypeVar("FittedModel", bound=Params)


class ParamWithDefault(Generic[Value]):
    """The declaration of a parameter in a class body. Each instance has its own `Param` under the same name."""

    def __init__(self, default: Value, doc: str, kw_only: bool) -> None:
        self.default, self.__doc__, self.kw_only = default, doc, kw_only

    def __repr__(self) -> str:
        return f"Param(default={self.default!r})"

    if TYPE_CHECKING:

        def __get__(self, instance: Params, owner: type) -> Param[Value]: ...

        def __set__(self, instance: Params, value: Value) -> None: ...


def define_param(*, default: Any, doc: str, kw_only: bool = True) -> Any:
    return ParamWithDefault(default, doc, kw_only)


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(define_param,))
class KeywordParams(Params):
    """`stage.name` is the `Param`, for a grid, and `stage.options.name` is its value. Assignment sets the value."""

    _declared_params: ClassVar[dict[str, inspect.Parameter]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        types = {name: hint for base in reversed(cls.__mro__) for name, hint in inspect.get_annotations(base).items()}
        declared = {name: param for name in types if isinstance(param := getattr(cls, name, None), ParamWithDefault)}
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        parameters = [
            inspect.Parameter(name, kinds[param.kw_only], default=param.default, annotation=get_args(types[name])[0])
            for name, param in declared.items()
        ]
        parameters.sort(key=lambda parameter: (parameter.kind, parameter.name not in ("sampler", "label_col")))
        cls._declared_params = {parameter.name: parameter for parameter in parameters}
        cls.__doc__ = insert_param_docs(
            cls.__doc__, {name: str(declared[name].__doc__) for name in cls._declared_params}
        )
        if "__init__" not in vars(cls):

            def __init__(self: Any, /, *args: Any, **params: Any) -> None:
                super(cls, self).__init__(*args, **params)

            instance = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
            __init__.__signature__ = inspect.Signature([instance, *parameters])  # type: ignore[attr-defined]
            cls.__init__ = __init__  # type: ignore[assignment]

    def __init__(self, *args: Any, **params: Any) -> None:
        super().__init__()
        for name in self._declared_params:
            setattr(self, name, Param(self, name, getattr(type(self), name).__doc__))
        self._setDefault(**{name: parameter.default for name, parameter in self._declared_params.items()})
        positional = inspect.Signature(list(self._declared_params.values())).bind(*args).arguments
        self.setParams(**positional, **params)
        self.__post_init__()

    def __post_init__(self) -> None:
        """Set the defaults that depend on other parameters."""

    def setParams(self, **params: Any) -> Self:
        """Set `params`, and return this stage."""
        for name in params:
            if name not in self._declared_params:
                raise self._create_unknown_param_error(name)
        for name, value in params.items():
            self.set(self.getParam(name), value)
        return self

    @property
    def options(self) -> SimpleNamespace:
        """The value of each parameter."""
        return SimpleNamespace(**{param.name: value for param, value in self.extractParamMap().items()})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._declared_params and not isinstance(value, Param):
            self.setParams(**{name: value})
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        values = {name: self.getOrDefault(name) for name in self._declared_params if self.isSet(name)}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    def _create_unknown_param_error(self, name: str) -> ImbalSparkError:
        return create_unknown_name_error(f"parameter of {type(self).__name__}:", name, self._declared_params)

    def _initialize_model(self, model: FittedModel, /, **attributes: Any) -> FittedModel:
        """Give `model` the fitted `attributes`, and the values of the parameters that it shares with this estimator."""
        vars(model).update(attributes)
        return self._copyValues(model)
