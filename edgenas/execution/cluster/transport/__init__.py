"""Running opaque requests on other machines through Dask. No module here imports a job type."""
