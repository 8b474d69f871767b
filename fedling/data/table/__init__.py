"""Reads CSV, TSV and space-separated logs. docs/tables.md gives the rules."""

import os

# Arrow reads these as it loads. Its own allocators reserve arenas larger than the agent's limit,
# and one of them starts a thread even when it is not used.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
