"""A machine as data."""

from tilewright.targets.host import host_target
from tilewright.targets.pools import Pool, PoolKind, rounded_up
from tilewright.targets.processors import usable_cores, usable_processors
from tilewright.targets.profiles import load_target, parse_toml, read_table, target_names, versions_of
from tilewright.targets.target import VECTOR_BYTES, WARP, Gpu, Target, Toolchain
