"""Runs an exported policy with onnxruntime and numpy alone. Copy this file to the lab machine, beside the policy.

    python onnx_runtime.py policy.onnx

It prints each design and asks for the response. Import `Experiment` to drive an instrument instead.
"""

import json
import math
import sys

import numpy as np
import onnxruntime as ort

TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(bool)": np.bool_}


class Experiment:
    """One run of the policy in a file from `policy.export`. Designs and outcomes are dicts, by site name."""

    def __init__(self, path):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # the tensors are tiny, so threads and memory pools only add time
        options.enable_cpu_mem_arena = options.enable_mem_reuse = False
        self.session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.about = json.loads(self.session.get_modelmeta().custom_metadata_map["pyro_dad"])
        self.designs, self.outcomes = locate(self.about["designs"]), locate(self.about["outcomes"])

        # onnxruntime reads and writes these rows in place, which is quicker than passing arrays on each call.
        self.rows, self.binding = {}, self.session.io_binding()
        for ports, bind in (
            (self.session.get_inputs(), self.binding.bind_ortvalue_input),
            (self.session.get_outputs(), self.binding.bind_ortvalue_output),
        ):
            for port in ports:
                array = np.zeros(port.shape, TYPES[port.type])
                bind(port.name, ort.OrtValue.ortvalue_from_numpy(array))
                self.rows[port.name] = memoryview(array[0])

        self.rows["design"][0] = math.nan  # there is no trial to record yet, so this only asks for the first design
        self.session.run_with_iobinding(self.binding)

    @property
    def done(self):
        return self.rows["done"][0]

    def propose(self):
        row = self.rows["next_design"].tolist()
        if math.isnan(sum(row)):
            raise ValueError("The design space has no allowed design left.")
        return {
            name: np.array(row[place], kind).reshape(shape).tolist() if shape else kind(row[place.start])
            for name, (place, shape, kind) in self.designs.items()
        }

    def record(self, outcomes, shown=None):
        """Records a trial, or a missed one if `outcomes` is None. `shown` gives designs that were not as proposed."""
        rows = self.rows
        rows["design"][:], rows["missed"][0] = rows["next_design"], outcomes is None
        if shown:
            fill(rows["design"], self.designs, shown)
        if outcomes is not None:
            if len(outcomes) < len(self.outcomes):
                raise ValueError(f"Give outcomes as a dict with the keys {list(self.outcomes)}.")
            fill(rows["outcome"], self.outcomes, outcomes)
        self.session.run_with_iobinding(self.binding)
        if not rows["accepted"][0]:
            sites = self.about["designs"] + self.about["outcomes"]
            rules = "; ".join(f"{site['name']!r} must be {site['allowed']}" for site in sites)
            raise ValueError(f"The trial is outside the model's support, and was not recorded: {rules}.")
        rows["state"][:] = rows["next_state"]


def locate(sites):
    """Each site's place in a row, with its shape and its kind of number."""
    places, start = {}, 0
    for site in sites:
        end = start + site["size"]
        places[site["name"]] = slice(start, end), tuple(site["shape"]), int if site["integer"] else float
        start = end
    return places


def fill(row, sites, values):
    for name, value in values.items():
        if name not in sites:
            raise ValueError(f"The keys must be among {list(sites)}, not {name!r}.")
        place, shape, _ = sites[name]
        if not shape and isinstance(value, (int, float)):
            row[place.start] = value
        elif np.shape(value) == shape and np.asarray(value).dtype.kind in "biuf":
            np.asarray(row)[place] = np.ravel(value)
        else:
            raise ValueError(f"{name!r} must be numbers in the shape {shape}, not {value!r}.")


def main(path):
    experiment = Experiment(path)
    while not experiment.done:
        print(experiment.propose())
        replies = {name: input(f"{name} (blank if missed): ").strip() for name in experiment.outcomes}
        try:
            experiment.record({n: json.loads(reply) for n, reply in replies.items()} if any(replies.values()) else None)
        except ValueError as error:
            print(error)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
