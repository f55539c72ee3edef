"""The CPU back end. `docs/cpu.md` explains how it works; `backend.CpuBackend` is the way in."""
