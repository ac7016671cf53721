"""What users stored with a released revcore, which every later one must open.

`format_1/` was written by commit 10978a6 and is never written again. To add a format,
run `python -m tests.stored.write FOLDER` with that release first on `PYTHONPATH`.
"""
