"""Joins a design's buses to softroce, under cocotb 1.9 and 2."""

from ._adapter import Adapter, AxisResponder, End
from ._bus import Bus, BusError, log
from ._phy import Gmii, Xgmii
from ._stream import Stream

__all__ = ["Adapter", "AxisResponder", "Bus", "BusError", "End", "Gmii", "Stream", "Xgmii", "log"]
