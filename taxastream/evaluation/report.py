"""Renders an evaluation as one self-contained HTML page with charts."""

import base64
import io
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from taxastream.core.plotting import create_figure, encode_png
from taxastream.evaluation.attention import draw_attention_figure
from taxastream.evaluation.results import Evaluation
from taxastream.evaluation.summary import MAX_TAIL_CLASS_SIZE, MIN_HEAD_CLASS_SIZE, JsonObject
from taxastream.models.metrics import compute_reliability_bins
from taxastream.training.examples import read_image

_MAX_LISTED_ERRORS = 24
_MAX_ATTENTION_IMAGES = 5
_MAX_CONFUSION_CLASSES = 60
_PROFILE_RANK_COUNT = 8
_THUMBNAIL_PX = 200


def write_report(output_path: Path, evaluation: Evaluation, summary: JsonObject) -> None:
    """Write the HTML page for `evaluation`, whose `summary` is from `summarize_evaluation`."""
    attention_rows = np.unique(
        np.linspace(0, len(evaluation.examples) - 1, _MAX_ATTENTION_IMAGES).astype(int)
    )
    attention_paths = [evaluation.examples[row].path for row in attention_rows]
    attention_figure = draw_attention_figure(evaluation.cascade.model, attention_paths)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("taxastream.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("report.html").render(
        summary,
        min_head_class_size=MIN_HEAD_CLASS_SIZE,
        max_tail_class_size=MAX_TAIL_CLASS_SIZE,
        max_confusion_classes=_MAX_CONFUSION_CLASSES,
        calibration_chart_url=_encode_data_url(encode_png(_draw_calibration_charts(evaluation))),
        confusion_chart_url=_encode_data_url(encode_png(_draw_confusion_matrix(evaluation))),
        attention_chart_url=_encode_data_url(encode_png(attention_figure)) if attention_figure else None,
        confident_errors=_list_most_confident_errors(evaluation),
    )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _list_most_confident_errors(evaluation: Evaluation) -> list[JsonObject]:
    confidences = evaluation.served_predictions.confidences
    error_rows = np.flatnonzero(~evaluation.is_correct)
    listed_rows = error_rows[np.argsort(-confidences[error_rows])[:_MAX_LISTED_ERRORS]]
    return [
        {
            "thumbnail_url": _encode_data_url(_create_png_thumbnail(evaluation.examples[row].path)),
            "file_name": evaluation.examples[row].path.name,
            "true_label": evaluation.labels[evaluation.true_classes[row]],
            "predicted_label": evaluation.labels[evaluation.predicted_classes[row]],
            "confidence": confidences[row],
        }
        for row in listed_rows
    ]


def _draw_calibration_charts(evaluation: Evaluation) -> Figure:
    """Draw accuracy against confidence, accuracy against agreement, and the mean probability by rank."""
    figure = create_figure(11, 3.5)
    confidence_axes, agreement_axes, profile_axes = figure.subplots(1, 3)
    _plot_accuracy_by_score(
        confidence_axes, "Confidence", evaluation.served_predictions.confidences, evaluation.is_correct
    )
    confidence_axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    _plot_accuracy_by_score(
        agreement_axes, "Agreement (S)", evaluation.served_predictions.agreement, evaluation.is_correct
    )
    _plot_probability_by_rank(profile_axes, evaluation)
    return figure


def _plot_accuracy_by_score(axes: Axes, score_name: str, scores: np.ndarray, is_correct: np.ndarray) -> None:
    axes.set(xlabel=score_name, ylabel="Accuracy", xlim=(0, 1), ylim=(0, 1))
    if np.isnan(scores).all():
        axes.text(0.5, 0.5, "Not measured with one member", horizontalalignment="center")
        return
    bins = compute_reliability_bins(scores, is_correct, bin_count=10)
    marker_areas = 12 + 250 * np.sqrt(bins.image_counts / bins.image_counts.sum())
    axes.scatter(bins.mean_scores, bins.accuracies, s=marker_areas, clip_on=False)


def _plot_probability_by_rank(axes: Axes, evaluation: Evaluation) -> None:
    """Plot the mean of the sorted probabilities, for each member and for the ensemble."""
    series_names = [*(member.name for member in evaluation.cascade.manifest.members), "ensemble"]
    series_probabilities = [
        *evaluation.exhaustive_result.member_probabilities,
        evaluation.served_predictions.probabilities,
    ]
    for name, probabilities in zip(series_names, series_probabilities, strict=True):
        descending_probabilities = -np.sort(-probabilities, axis=1)
        rank_means = descending_probabilities[:, :_PROFILE_RANK_COUNT].mean(axis=0)
        axes.semilogy(np.arange(1, len(rank_means) + 1), rank_means, marker=".", label=name)
    axes.set(xlabel="Rank of the class", ylabel="Mean probability")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.legend(fontsize=7)


def _select_most_confused_classes(evaluation: Evaluation) -> np.ndarray:
    """Return, in ascending order, the indexes of the classes that take part in the most errors."""
    true_classes = evaluation.true_classes
    predicted_classes = evaluation.predicted_classes
    is_error = ~evaluation.is_correct
    confused_classes = np.concatenate([true_classes[is_error], predicted_classes[is_error]])
    error_counts = np.bincount(confused_classes, minlength=len(evaluation.labels))
    present_classes = np.union1d(true_classes, predicted_classes)
    by_error_count = np.argsort(-error_counts[present_classes], kind="stable")
    return np.sort(present_classes[by_error_count[:_MAX_CONFUSION_CLASSES]])


def _draw_confusion_matrix(evaluation: Evaluation) -> Figure:
    """Draw the counts, each shaded by its share of the true class."""
    classes = _select_most_confused_classes(evaluation)
    true_indicators = (evaluation.true_classes == classes[:, None]).astype(np.float32)
    counts = true_indicators @ (evaluation.predicted_classes[:, None] == classes)
    supports = np.bincount(evaluation.true_classes, minlength=len(evaluation.labels))
    shares = counts / supports[classes, None].clip(min=1)

    side_in = 3 + 0.22 * len(classes)
    figure = create_figure(side_in, side_in)
    axes = figure.subplots()
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*np.nonzero(counts), strict=True):
        text_color = "white" if shares[row, column] > 0.4 else "black"
        axes.text(
            column, row, f"{counts[row, column]:.0f}", ha="center", va="center", fontsize=6, color=text_color
        )
    tick_labels = [evaluation.labels[index][:40] for index in classes]
    axes.set_xticks(range(len(classes)), tick_labels, rotation=90, fontsize=8)
    axes.set_yticks(range(len(classes)), tick_labels, fontsize=8)
    axes.set(xlabel="Predicted label", ylabel="True label")
    return figure


def _create_png_thumbnail(image_path: Path) -> bytes:
    image = read_image(image_path, input_px=0).image
    image.thumbnail((_THUMBNAIL_PX, _THUMBNAIL_PX))
    png_buffer = io.BytesIO()
    image.save(png_buffer, "PNG")
    return png_buffer.getvalue()


def _encode_data_url(png_bytes: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png_bytes).decode()
