from .building import build as build
from .errors import BadRow as BadRow
from .errors import DataError as DataError
from .errors import MissingExtra as MissingExtra
from .errors import OutputError as OutputError
from .errors import RecipeError as RecipeError
from .errors import StorageError as StorageError
from .errors import TokenizerError as TokenizerError
from .errors import TokenloomError as TokenloomError
from .inspection.scanning import scan as scan
from .recipe.loading import load_recipe as load_recipe
from .recipe.schema import Recipe as Recipe
from .training.collating import Collator as Collator
from .training.loading import get_dataset as get_dataset

__version__: str
