"""Register plans of your own beside the built-in ones, and choose among them for a job."""

from oxccl.registry._choose import Choice, init_plans
from oxccl.registry._entries import (
    Collective,
    register_ef_file,
    register_msccl_program,
    register_synthesis_plan,
)
from oxccl.registry._table import print_plans, tabulate_plans

__all__ = [
    "Choice",
    "Collective",
    "init_plans",
    "print_plans",
    "register_ef_file",
    "register_msccl_program",
    "register_synthesis_plan",
    "tabulate_plans",
]
