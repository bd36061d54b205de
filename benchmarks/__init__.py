"""Commands that measure tripwatch against its peers. Run one as `python -m benchmarks.NAME`."""
