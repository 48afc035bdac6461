"""Any input gives a result or a CallboardError. For a longer run, set FUZZ_EXAMPLES to a few thousand."""

from tests.models.conftest import no_provider_settings, server  # noqa: F401
