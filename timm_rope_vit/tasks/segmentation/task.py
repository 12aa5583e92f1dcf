from ..interface import Task
from .card import values_of
from .fitting import fit
from .predicting import predict
from .scoring import evaluate

TASK = Task(
    model="a segmenter",
    data="`masks`, or a folder that was prepared with them",
    fit=fit,
    fit_options=("scales",),
    evaluate=evaluate,
    predict=predict,
    predict_options=("overlay", "areas", "objects", "native"),
    mask_values=values_of,
)
