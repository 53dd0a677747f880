"""Dataset readers, dataset mixtures and procedural scenes."""

from ugg4d.data.check import check_dataset
from ugg4d.data.clip import Clip
from ugg4d.data.dataset import Dataset, open_dataset
from ugg4d.data.mixture import Excerpt, Mixture, Source
from ugg4d.data.writer import write_clip

__all__ = ["Clip", "Dataset", "Excerpt", "Mixture", "Source", "check_dataset", "open_dataset", "write_clip"]
