"""A Ray cluster on this machine that talks to no other. The Ray examples and tests run on it."""

import os
import site
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def local_ray(**options):
    """Takes the options of `ray.init`. With a cluster of your own, call `ray.init()` in place of this."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        # Unless this file is in its home, Ray asks three clouds' metadata services where it is, statistics or not.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": folder,
            "PYTHONUSERBASE": site.getuserbase(),  # which would move with the home
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_event_log_reporter_enabled": "0",  # or events go to the dashboard's port, whoever listens there
            # On Linux too, this makes Ray use loopback, and not look for its address by a route to 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with mock.patch.dict(os.environ, settings):
            import ray
            from ray._private import ray_constants

            # The last setting is read on import, which may be past. A TPU would be looked up in Google's metadata.
            with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
                ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, **options)
                try:
                    yield
                finally:
                    ray.shutdown()
