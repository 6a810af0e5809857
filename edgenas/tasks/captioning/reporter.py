"""A captioner's content in the reports: BLEU, the decoder and sample captions."""

from collections.abc import Mapping, Sequence

from edgenas.core.formatting import format_count, format_epoch_count, format_short_count
from edgenas.core.records import Candidate, JsonObject
from edgenas.core.sections import Matrix, Row, Section, Tile
from edgenas.runs.events import StartEvent
from edgenas.tasks.captioning.spec import CaptioningSpec
from edgenas.tasks.reporter import TaskReporter, describe_test_images

_BLEU_COLUMNS = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4")
_BLEU_NOTE = (
    "Corpus BLEU out of 100, of captions generated without teacher forcing, in lower case and "
    "without punctuation."
)


class CaptioningReporter(TaskReporter[CaptioningSpec]):
    """Reports BLEU-1 to BLEU-4, and costs per generated caption."""

    metric_note = "BLEU-4 is computed on greedy captions. Training keeps the best-scoring weights."
    latency_definition = "the sum of its graph calls' medians, without the beam search's own time"
    loss_note = "The loss is per word, with teacher forcing. The training loss includes dropout."
    prediction_unit = "caption"
    evaluate_command = "caption evaluate"

    def build_metric_tiles(
        self, candidate: Candidate, details: JsonObject, report: JsonObject | None
    ) -> list[Tile]:
        if report is not None:
            images = format_count(report["test_images"], "image")
            note = f"With a beam of {report['beam']}, on {images}"
            name = f"Test BLEU-4 in {report['precision']}"
            return [Tile(name, f"{report['test_bleu'][-1]:.1f}", note)]
        if "bleu" not in details:
            return super().build_metric_tiles(candidate, details, report)
        note = f"With greedy decoding, on {format_count(candidate.score.images, 'image')}"
        return [
            Tile(f"Validation BLEU-{order}", f"{details['bleu'][order - 1]:.1f}", note)
            for order in (1, 4)
        ]

    def build_macs_tile(self, candidate: Candidate, report: JsonObject | None) -> Tile:
        if report is not None:
            return Tile("Multiply-adds", format_short_count(report["macs"]), "Mean per caption")
        value = format_short_count(candidate.macs)
        encoder_macs = sum(stage.macs for stage in candidate.stages if stage.name != "decoder")
        if candidate.macs > encoder_macs:
            return Tile("Multiply-adds", value, "Per caption, with an estimated length")
        # Run format 1 did not count the decoder before an export.
        return Tile("Encoder's multiply-adds", value, "Per image")

    def build_model_sections(
        self, candidate: Candidate, details: JsonObject, start: StartEvent
    ) -> list[Section | Matrix]:
        spec, score = self.spec, candidate.score
        rows = [("Encoder", f"{candidate.summary}; {'fine-tuned' if spec.fine_tune else 'frozen'}")]
        if "grid" in details:
            rows.append(("Attention", "over {}x{} positions".format(*details["grid"])))
        train_images = format_count(start.train_images, "image")
        rows += [
            ("Decoder", f"an LSTM of size {spec.decoder_size}, with {len(spec.words):,} words"),
            ("Training", f"{format_epoch_count(score.epochs)} on {train_images}"),
            ("Parameters", f"{candidate.params:,}"),
        ]
        sections: list[Section | Matrix] = [Section("Captioner", rows)]
        if "bleu" in details:
            title = f"BLEU on {format_count(score.images, 'validation image')}"
            sections.append(_build_bleu_section(title, "Decoding", {"greedy": details["bleu"]}))
        if "examples" in details:
            header = ("Generated", "First reference")
            sections.append(Section("Sample validation captions", details["examples"], header))
        return sections

    def format_precision_metrics(self, report: JsonObject) -> dict[str, dict[str, str]]:
        cells = {"Beam": str(report["beam"]), "Test BLEU-4": f"{report['test_bleu'][-1]:.1f}"}
        return {report["precision"]: cells}

    def list_export_rows(self, report: JsonObject) -> list[Row]:
        decoding = f"a beam of {report['beam']}" if report["beam"] > 1 else "greedy"
        same_count = report["pytorch_check"]["same_captions"]
        return [
            ("Decoding", f"{decoding}, over {report['words']:,} words"),
            ("Captions", f"{same_count:,} of {report['test_images']:,} are the same as PyTorch's"),
        ]

    def describe_export_costs(self, report: JsonObject) -> str:
        return (
            "Latency and multiply-adds are for a whole caption, including the search: one encoder "
            f"call and a mean of {report['steps']:.1f} decoder calls."
        )

    def build_export_sections(self, report: JsonObject) -> list[Section | Matrix]:
        scores = {
            f"{report['runtime']}, {report['precision']}": report["test_bleu"],
            "PyTorch": report["pytorch_check"]["test_bleu"],
        }
        title = f"Test BLEU on {describe_test_images(report)}"
        return [_build_bleu_section(title, "Runtime", scores)]


def build_evaluation_section(data: JsonObject) -> Section:
    """Return the table for the result of `evaluate_captioner`."""
    title = f"BLEU on {format_count(data['images'], 'image')}"
    return _build_bleu_section(title, "Decoding", data["bleu"])


def _build_bleu_section(
    title: str, name_column: str, bleu_by_name: Mapping[str, Sequence[float]]
) -> Section:
    rows = [(name, *(f"{value:.1f}" for value in bleu)) for name, bleu in bleu_by_name.items()]
    return Section(title, rows, (name_column, *_BLEU_COLUMNS), _BLEU_NOTE)
