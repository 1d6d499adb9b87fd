from plumeforge.errors import InputError as InputError
from plumeforge.errors import PlumeforgeError as PlumeforgeError
from plumeforge.errors import ProcessingError as ProcessingError
from plumeforge.pipelines.commands.benchmark import build_benchmark as build_benchmark
from plumeforge.pipelines.commands.calibrate import calibrate as calibrate
from plumeforge.pipelines.commands.convert import convert as convert
from plumeforge.pipelines.commands.evaluate import evaluate as evaluate
from plumeforge.pipelines.commands.export import export as export
from plumeforge.pipelines.commands.generate import generate as generate
from plumeforge.pipelines.commands.inspect import inspect as inspect
from plumeforge.pipelines.commands.masks import masks as masks
from plumeforge.pipelines.commands.plumes import write_plume_library as write_plume_library
from plumeforge.pipelines.commands.predict import predict as predict
from plumeforge.pipelines.commands.run import run as run
from plumeforge.pipelines.commands.watch import send_test_alarm as send_test_alarm
from plumeforge.pipelines.commands.watch import watch as watch
from plumeforge.pipelines.datasets.reading import read_dataset as read_dataset
from plumeforge.pipelines.serving.predictor import load_model as load_model
from plumeforge.tune.search import sweep as sweep

__version__: str
