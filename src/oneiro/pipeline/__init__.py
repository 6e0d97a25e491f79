"""`improve`: rounds that record episodes, learn from them and measure the result.

Read `improve.py`, `loop.py` and `stage.py`, and then a method's `stages.py`.
"""
