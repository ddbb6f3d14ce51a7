"""The knowledge behind `ckptfix explain`.

Error messages are explained in `messages.yaml`. Findings are explained in their rules and in `codes.yaml`.
"""
