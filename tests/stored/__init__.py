"""What users stored with a released revcore, which every later one must open.

`format_1/` was written by release 0.1.0 (commit 10978a6), and `format_2/` by 0.2.0
(commit 4faae17). Neither is ever written again. To add a format, copy `tests/` into a
checkout of that release, and run `python -m tests.stored.write FOLDER` there.
"""
