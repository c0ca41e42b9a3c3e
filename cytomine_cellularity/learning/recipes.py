"""How each published method learns its cascade from labels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..errors import CellularityError
from ..nuclei.azimi import FEATURE_SETS, Azimi
from ..nuclei.classes import BENIGN, CALLS, CLASSES, FALSE_NUCLEUS, LABEL_CLASSES, MALIGNANT, REJECTED, STROMAL
from ..nuclei.peikari import STROMAL_AXIS_RATIO, Peikari
from ..nuclei.published import AXIS_RATIO_FEATURE, Published
from .cascade import CERTAIN, STAGES, Cascade
from .examples import Examples, Reference
from .folds import make_folds
from .model import Model
from .svm import Answers, Machine, Search, fit_machine, median_of_folds, one_at_a_time

_CELL_MARGIN_UM = 5.5  # Peikari's dilation of size 11, as the radius of a disc
_FEWEST_LABELS = 10  # of malignant nuclei, and of others
_EPITHELIAL_HINT = " If the epithelial ones are malignant, say so with --label epithelial=malignant."


@dataclass(frozen=True)
class Question:
    title: str
    yes: tuple[str, ...]
    no: tuple[str, ...]
    balanced: bool = False

    def sides(self, allowed: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The labels that say yes, and those that say no. A set with classes on both sides says neither."""
        yes, no = (np.asarray(allowed[:, np.isin(CALLS, side)].any(axis=1)) for side in (self.yes, self.no))
        return yes & ~no, no & ~yes


@dataclass(frozen=True)
class Recipe:
    questions: Mapping[str, Question]  # by stage; one without a question is passed with yes
    features: tuple[str, ...]
    search: Search
    folds: int
    stromal_ratio: float = np.inf


_IS_NUCLEUS = Question("Nucleus or not", CLASSES, (FALSE_NUCLEUS,))
RECIPES = {
    Peikari.name: Recipe(
        {
            "nucleus": _IS_NUCLEUS,
            "epithelial": Question("Epithelial or not", LABEL_CLASSES["epithelial"], ("lymphocyte", "stromal")),
            "malignant": Question("Malignant or benign", ("malignant",), ("benign",)),
            "lymphocyte": Question("Lymphocyte or stromal", ("lymphocyte",), ("stromal",)),
        },
        Peikari.feature_names[AXIS_RATIO_FEATURE + 1 :],
        median_of_folds,
        folds=5,
        stromal_ratio=STROMAL_AXIS_RATIO,
    ),
    Azimi.name: Recipe(
        {
            "nucleus": _IS_NUCLEUS,
            "malignant": Question("Cancer or not", ("malignant",), LABEL_CLASSES["non-cancer"], balanced=True),
        },
        FEATURE_SETS[3],
        one_at_a_time,
        folds=10,
    ),
}


def untaught_model(method: Published) -> Model:
    count = len(method.feature_names)
    examples = Examples.none(count)
    cascade = fit_cascade(method, examples, {})
    return Model(method.name, method, cascade, _CELL_MARGIN_UM, {}, Reference.none(count), examples, False, {}, {})


def check_enough(method: Published, examples: Examples) -> None:
    """Unlike the network, these methods know nothing but the labels."""
    malignant, others = RECIPES[Azimi.name].questions["malignant"].sides(examples.allowed)
    if min(malignant.sum(), others.sum()) < _FEWEST_LABELS:
        undecided = examples.allowed[:, MALIGNANT].sum() > malignant.sum()
        raise CellularityError(
            f"The {method.name} method learns from your labels alone, and needs at least {_FEWEST_LABELS} malignant "
            f"nuclei and {_FEWEST_LABELS} others. There are {malignant.sum():,} and {others.sum():,}."
            + (_EPITHELIAL_HINT if undecided else "")
        )


def fit_cascade(method: Published, examples: Examples, patients: Mapping[str, str]) -> Cascade:
    recipe = RECIPES[method.name]
    blank = scaling(examples, np.isin(method.feature_names, recipe.features), recipe.stromal_ratio)
    machines = []
    for stage in STAGES:
        question = recipe.questions.get(stage, Question("", (), ()))
        answers = answers_to(question, blank, examples, patients, recipe.folds)
        if answers.yes.all() or not answers.yes.any():
            machines.append(Machine(np.empty(0, np.intp), np.empty(0), CERTAIN if answers.yes.all() else -CERTAIN))
        else:
            machines.append(fit_machine(answers, recipe.search, question.balanced))
    bias, gamma, penalty = np.array([(one.bias, one.gamma, one.penalty) for one in machines], np.float32).T
    return replace(
        blank,
        vectors=examples.features[np.concatenate([one.rows for one in machines])],
        stage=np.arange(len(STAGES), dtype=np.int8).repeat([len(one.rows) for one in machines]),
        weights=np.concatenate([one.weights for one in machines], dtype=np.float32),
        bias=bias,
        gamma=gamma,
        penalty=penalty,
    )


def scaling(examples: Examples, used: NDArray[np.bool_], stromal_ratio: float = np.inf) -> Cascade:
    """A cascade without stages, which gives the `used` features a mean of 0 and a spread of 1."""
    features = examples.features.astype(float) if len(examples) else np.zeros((1, len(used)))
    spread, none = features.std(axis=0), np.empty(0, np.float32)
    centre, scale = features.mean(axis=0), used / np.where(spread > 0, spread, np.inf)
    centre32, scale32, ratio = (np.asarray(array, np.float32) for array in (centre, scale, stromal_ratio))
    return Cascade(centre32, scale32, examples.features[:0], np.empty(0, np.int8), none, none, none, none, ratio)


def answers_to(
    question: Question, cascade: Cascade, examples: Examples, patients: Mapping[str, str], folds: int
) -> Answers:
    yes, no = question.sides(examples.allowed)
    rows = np.flatnonzero((yes | no) & ~cascade.elongated(examples.features))
    image, xy_um = examples.image[rows], examples.xy_um[rows]
    fold = make_folds(image, xy_um, patients, folds).of(image, xy_um)
    return Answers(rows, cascade.scaled(examples.features[rows]), yes[rows], fold, np.ones(len(rows)))


def remarks(method: Published, cascade: Cascade, examples: Examples) -> list[str]:
    """What the labels could not teach."""
    questions, elongated = RECIPES[method.name].questions, cascade.elongated(examples.features)
    decided = np.any(
        [question.sides(examples.allowed) for name, question in questions.items() if name != "nucleus"], (0, 1)
    )
    unused = ~decided & ~examples.allowed[:, REJECTED]
    notes = []
    if elongated.any():
        notes.append(f"Labelled nuclei so long that they count as stromal whatever their label: {elongated.sum():,}.")
    if unused.any():
        notes.append(f"Labels that do not say cancer or not: {unused.sum():,} left out.{_EPITHELIAL_HINT}")
    if cascade.bias[STAGES.index("malignant")] == CERTAIN:
        notes.append("No nucleus is labelled benign, so the model calls all epithelium malignant.")
    elif isinstance(method, Peikari):
        benign = examples.features[examples.allowed[:, BENIGN] & (examples.allowed.sum(axis=1) == 1)]
        if (called := (cascade.calls(benign) == BENIGN).sum()) < len(benign) / 2:
            notes.append(f"Of the {len(benign):,} benign nuclei that it was given, the model recognises {called:,}.")
    if not examples.allowed[:, STROMAL].any():
        notes.append("No nucleus is labelled stromal, so the model may count round stromal nuclei as malignant.")
    return notes
