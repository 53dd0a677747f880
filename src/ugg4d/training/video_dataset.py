"""Replace a run's unlabelled videos with pseudo-labelled clips, and hold some out for validation."""

import json
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from ugg4d.data import Clip, Dataset, Mixture, open_dataset
from ugg4d.data.readers.generic import CLIPS, VIDEOS
from ugg4d.evaluation.metrics import Metrics
from ugg4d.evaluation.resume_state import write_text
from ugg4d.pipeline import Pipeline
from ugg4d.runtime.distributed import gather_results, shard_items
from ugg4d.runtime.errors import UserError
from ugg4d.training.checkpoints import FORMAT_VERSION, read_versioned_json
from ugg4d.training.config import TrainConfig
from ugg4d.training.distributed import ProcessGroup
from ugg4d.training.initialisation import is_untrained
from ugg4d.training.pseudo_labels import PseudoLabeller, VideoSegment
from ugg4d.training.run_directory import LABELS_FILE, RunDirectory
from ugg4d.training.validation import format_score_change, score_clips, select_held_out_clips

_UNLABELLED_HINT = "to train on RGB only, set label_videos = false under [runtime]"


@dataclass
class _LabelRecord:
    """The content of labels.json."""

    pieces: list[list[VideoSegment]]
    """One list per source of the mixture."""
    held_out: list[str] = field(default_factory=list)
    before: list[Metrics] = field(default_factory=list)
    after: list[Metrics] = field(default_factory=list)


class UnlabelledVideos:
    def __init__(self, config: TrainConfig, directory: RunDirectory, ranks: ProcessGroup) -> None:
        self._config, self._path, self._ranks = config, directory.path / LABELS_FILE, ranks
        self._cache = directory.cache / "model-labelled"
        self._record: _LabelRecord | None = None

    def apply_labels(self, mixture: Mixture, resuming: bool) -> None:
        """Replace the datasets of `mixture` in place. With `resuming`, reuse the stored labels, if any."""
        if resuming:
            self._record = self._read_record(mixture) if self._path.exists() else None
        elif self._config.runtime.label_videos:
            self._record = self._create_record(mixture)
        for source, segments in enumerate(self._record.pieces if self._record else []):
            if segments and (dataset := mixture.datasets[source]):
                mixture.datasets[source] = self._replace_labelled_videos(dataset, segments)

    def save_record(self) -> None:
        if self._record is None:
            self._path.unlink(missing_ok=True)
        else:
            record = {"format_version": FORMAT_VERSION} | asdict(self._record)
            write_text(self._path, json.dumps(record, indent=1) + "\n")

    def report_validation(self) -> None:
        if (record := self._record) and record.held_out:
            record.after = self._score_clips(self._load_pipeline(self._path.parent), record.held_out)
            self.save_record()
            self._ranks.log(format_score_change(record.before, record.after))

    def _read_record(self, mixture: Mixture) -> _LabelRecord | None:
        stored = read_versioned_json(self._path)
        segments = [[VideoSegment(**segment) for segment in source] for source in stored["pieces"]]
        clips = (clip for source in segments for segment in source for clip in segment.clips)
        if all((self._cache / clip).is_dir() for clip in clips):
            return _LabelRecord(segments, stored["held_out"], stored["before"])
        return self._create_record(mixture)

    def _create_record(self, mixture: Mixture) -> _LabelRecord | None:
        unlabelled = [_find_unlabelled_clips(dataset) if dataset else [] for dataset in mixture.datasets]
        if not any(unlabelled):
            return None
        if is_untrained(self._config.model):
            raise UserError(f"{self._config.model} cannot label videos: pass a trained --model, or {_UNLABELLED_HINT}")
        if self._config.objective.unknown_depth != "ignored":
            raise UserError('model-labelled depth has holes, so it needs unknown_depth = "ignored"')
        pipeline, record = self._load_pipeline(self._config.model), _LabelRecord([])
        labeller = PseudoLabeller(pipeline, self._cache)
        for dataset, names in zip(mixture.datasets, unlabelled, strict=True):
            videos: list[list[VideoSegment]] = []
            if dataset:
                videos = gather_results(_log_labelling(labeller(dataset, name)) for name in shard_items(names))
            record.pieces.append([segment for video in videos for segment in video])
            usable = _list_unique_clips(videos)
            if dataset and len(names) == len(dataset) and not usable:
                first = videos[0][0]
                raise UserError(
                    f"nothing in {dataset.root} could be labelled; {first.video}: {first.reason}. "
                    f"Use videos with camera translation or, {_UNLABELLED_HINT}"
                )
            record.held_out += select_held_out_clips(usable)
        if record.held_out:
            self._ranks.log(f"model-labelled clips held out of training: {len(record.held_out)}")
            record.before = self._ranks.run_on_main(lambda: self._score_clips(pipeline, record.held_out))
        else:
            self._ranks.log("too few model-labelled clips to hold any out, so validation is skipped")
        return record

    def _replace_labelled_videos(self, dataset: Dataset, segments: list[VideoSegment]) -> Dataset:
        assert self._record is not None
        unlabelled, held_out = {segment.video for segment in segments}, set(self._record.held_out)
        clips = {clip: segment.video for segment in segments for clip in segment.clips if clip not in held_out}
        named_openers = zip(dataset.names, dataset.openers, strict=True)
        openers = {name: opener for name, opener in named_openers if name not in unlabelled}
        openers |= {f"{video} ({clip})": partial(_open_clip, self._cache / clip) for clip, video in clips.items()}
        if not openers:
            raise UserError(f"all of {dataset.root} is held out, as another dataset has the same videos")
        return replace(dataset, names=tuple(openers), openers=list(openers.values()))

    def _load_pipeline(self, model: str | Path) -> Pipeline:
        return Pipeline.load(model, device=str(self._ranks.device))

    def _score_clips(self, pipeline: Pipeline, clips: list[str]) -> list[Metrics]:
        return score_clips(pipeline, [_open_clip(self._cache / clip) for clip in clips])


def _find_unlabelled_clips(dataset: Dataset) -> list[str]:
    """Return the names of the clips that have neither cameras nor depth."""

    def is_unlabelled(index: int) -> bool:
        try:
            clip = dataset[index]
        except UserError:
            return False  # The mixture skips and counts corrupt clips.
        return clip.c2w is None and clip.depth is None

    if dataset.layout != CLIPS.name:
        return list(dataset.names) if dataset.layout == VIDEOS.name else []
    return [name for index, name in enumerate(dataset.names) if is_unlabelled(index)]


def _list_unique_clips(videos: list[list[VideoSegment]]) -> list[tuple[str, ...]]:
    """Return the clips of each video that has any. Duplicate videos have the same clips and appear once."""
    clips = (tuple(clip for segment in video for clip in segment.clips) for video in videos)
    return list(dict.fromkeys(filter(None, clips)))


def _log_labelling(segments: list[VideoSegment]) -> list[VideoSegment]:
    kept_count, frame_count = sum(segment.kept for segment in segments), sum(segment.frames for segment in segments)
    reasons = dict.fromkeys(segment.reason for segment in segments if segment.reason)
    print(f"{segments[0].video}: {kept_count} of {frame_count} frames model-labelled", *reasons, sep="; ", flush=True)
    return segments


def _open_clip(directory: Path) -> Clip:
    return open_dataset(directory, CLIPS.name)[0]
