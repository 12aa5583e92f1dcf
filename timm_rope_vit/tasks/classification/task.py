from ..interface import Task
from .fitting import fit
from .predicting import predict
from .scoring import evaluate

TASK = Task(
    model="a classifier",
    data="a folder with one subfolder per class, or `labels`",
    fit=fit,
    evaluate=evaluate,
    predict=predict,
    predict_options=("native",),
    can_fine_tune=True,
)
