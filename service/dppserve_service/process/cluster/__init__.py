"""Work on blocks of rows, on a Dask cluster that shares the data folder."""
