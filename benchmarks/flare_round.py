"""One encrypted round of NVIDIA FLARE, with its own classes and their defaults.

`speed.py` runs this in FLARE's environment. Each line of input gives a model's shapes, and each line of JSON
on the output the cost of a round.
"""

import json
import sys
import time

import numpy as np
import tenseal
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper
from nvflare.app_opt.he.decomposers import CKKSVectorDecomposer
from nvflare.app_opt.he.homomorphic_encrypt import serialize_nested_dict
from nvflare.app_opt.he.model_decryptor import HEModelDecryptor
from nvflare.app_opt.he.model_encryptor import HEModelEncryptor
from nvflare.lighter.impl.he import HEBuilder

STEPS = 100


def one_round(shapes, clients):
    builder, encryptor, decryptor = HEBuilder(), HEModelEncryptor(), HEModelDecryptor()
    builder.initialize(None, None)
    context = tenseal.context_from(builder.get_serialized_context(is_client=True))
    encryptor.tenseal_context = decryptor.tenseal_context = context
    encryptor.encrypt_layers, encryptor.n_iter = [True], STEPS
    decomposer, helper = CKKSVectorDecomposer(), WeightedAggregationHelper(weigh_by_local_iter=False)
    rng = np.random.default_rng(0)
    updates = [
        {name: 1e-3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for _ in range(clients)
    ]

    cpu, wall, up = time.process_time(), time.perf_counter(), 0
    for client, update in enumerate(updates):
        vectors, layers = encryptor.encryption(dict(update), FLContext())
        sent = {name: decomposer.decompose(vector) for name, vector in vectors.items()}
        up += sum(len(ciphertext) for ciphertext, _context in sent.values())
        helper.add({name: decomposer.recompose(each) for name, each in sent.items()}, STEPS, str(client), 0)
    model = serialize_nested_dict(helper.get_result())
    for _ in range(clients):
        mean = decryptor.decryption(dict(model), layers, FLContext())
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall

    for name, values in mean.items():
        assert np.allclose(values, np.mean([each[name].ravel() for each in updates], 0), atol=1e-5), name
    return {"cpu": cpu, "wall": wall, "up": up / clients, "down": sum(map(len, model.values()))}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(one_round(**json.loads(line))), flush=True)
