from .data.read import read as read
from .errors import BetahatError as BetahatError
from .errors import BetahatWarning as BetahatWarning
from .errors import FormulaError as FormulaError
from .examples import example as example
from .model.fit import Fit as Fit
from .model.lm import lm as lm
from .model.storage import load as load
from .results import Result as Result
from .results import Test as Test

__version__: str
