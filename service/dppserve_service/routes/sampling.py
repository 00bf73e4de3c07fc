"""DPP and m-DPP samples."""

from dppserve.laws.warm_up import compile_sampling
from dppserve_service.operations.sampling import plan_dpp, plan_m_dpp
from dppserve_service.routing import Operation
from dppserve_service.schemas.sampling import DppSampleRequest, MDppSampleRequest, SampleAnswer

OPERATIONS = [
    Operation(
        "/v1/dpp/sample", "sampleDpp", "Draw diverse subsets of random size", DppSampleRequest, SampleAnswer, plan_dpp
    ),
    Operation(
        "/v1/m-dpp/sample",
        "sampleMDpp",
        "Draw diverse subsets of a fixed size",
        MDppSampleRequest,
        SampleAnswer,
        plan_m_dpp,
    ),
]

warm_up = compile_sampling
