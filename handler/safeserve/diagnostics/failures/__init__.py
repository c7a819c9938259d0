"""The known failures. Where two match the same line, the earlier one wins."""

from safeserve.diagnostics.failures import compiling, gpu, hosts, models, versions

ENTRIES = (*hosts.HARMLESS, *compiling.ENTRIES, *gpu.ENTRIES, *versions.ENTRIES, *models.ENTRIES, *hosts.ENTRIES)
