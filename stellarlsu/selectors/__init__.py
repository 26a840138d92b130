"""The built-in selectors."""

lazy from stellarlsu.selectors.backward_ipls import BackwardIPLS
lazy from stellarlsu.selectors.cars import CARS
lazy from stellarlsu.selectors.chain import Chain
lazy from stellarlsu.selectors.elastic_net import ElasticNet
lazy from stellarlsu.selectors.forward_ipls import ForwardIPLS
lazy from stellarlsu.selectors.forward_stepwise import ForwardStepwise
lazy from stellarlsu.selectors.interval_random_frog import IntervalRandomFrog
lazy from stellarlsu.selectors.ipls import IPLS
lazy from stellarlsu.selectors.lasso_lars import LassoLars
lazy from stellarlsu.selectors.lasso_lars_bs import LassoLarsBS
lazy from stellarlsu.selectors.local_stepwise import LocalStepwise
lazy from stellarlsu.selectors.mcuve import MCUVE
lazy from stellarlsu.selectors.multi_task_lasso import MultiTaskLasso
lazy from stellarlsu.selectors.random_frog import RandomFrog
lazy from stellarlsu.selectors.relevance import Relevance
lazy from stellarlsu.selectors.spa import SPA
lazy from stellarlsu.selectors.vip import VIP
lazy from stellarlsu.selectors.vissa import VISSA

__all__ = [
    "CARS",
    "IPLS",
    "MCUVE",
    "SPA",
    "VIP",
    "VISSA",
    "BackwardIPLS",
    "Chain",
    "ElasticNet",
    "ForwardIPLS",
    "ForwardStepwise",
    "IntervalRandomFrog",
    "LassoLars",
    "LassoLarsBS",
    "LocalStepwise",
    "MultiTaskLasso",
    "RandomFrog",
    "Relevance",
]
