"""Client data: datasets, and their packing into a cohort for the worker."""
