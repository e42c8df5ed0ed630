"""Name → the function that builds a fresh Task."""

from tests.zoo import encoders, generative, graphs, language, multimodal, objectives, sequences, vision
from tests.zoo.case import Case

ZOO = {
    name: value
    for module in (language, encoders, sequences, vision, multimodal, graphs, generative, objectives)
    for name, value in vars(module).items()
    if isinstance(value, Case)
}
