"""Runs an exported policy with onnxruntime and numpy alone. Copy this file to the lab machine, beside the policy.

    python onnx_runtime.py policy.onnx

It prints each design and asks for the response. Import `Experiment` to drive an instrument instead.
"""

import json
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

        # onnxruntime reads and writes these arrays in place.
        self.rows, self.binding = {}, self.session.io_binding()
        for ports, bind in (
            (self.session.get_inputs(), self.binding.bind_ortvalue_input),
            (self.session.get_outputs(), self.binding.bind_ortvalue_output),
        ):
            for port in ports:
                array = np.zeros(port.shape, TYPES[port.type])
                bind(port.name, ort.OrtValue.ortvalue_from_numpy(array))
                self.rows[port.name] = array[0]
        self.shown = split(self.rows["design"], self.about["designs"])
        self.measured = split(self.rows["outcome"], self.about["outcomes"])
        self.proposed = split(self.rows["next_design"], self.about["designs"])

        self.rows["design"][:] = np.nan  # there is no trial to record yet, so this only asks for the first design
        self.session.run_with_iobinding(self.binding)

    @property
    def done(self):
        return bool(self.rows["done"][0])

    def propose(self):
        if any(value != value for value in self.rows["next_design"].tolist()):
            raise ValueError("The design space has no allowed design left.")
        return {
            site["name"]: (value.astype(int) if site["integer"] else value).tolist()
            for site, value in zip(self.about["designs"], self.proposed.values())
        }

    def record(self, outcomes, shown=None):
        """Records a trial, or a missed one if `outcomes` is None. `shown` gives designs that were not as proposed."""
        self.rows["design"][:] = self.rows["next_design"]
        self.rows["outcome"][:] = np.nan
        self.rows["missed"][0] = outcomes is None
        fill(self.shown, shown or {})
        fill(self.measured, outcomes or {})
        self.session.run_with_iobinding(self.binding)
        if not self.rows["accepted"][0]:
            sites = self.about["designs"] + self.about["outcomes"]
            rules = "; ".join(f"{site['name']!r} must be {site['allowed']}" for site in sites)
            raise ValueError(f"The trial is outside the model's support, and was not recorded: {rules}.")
        self.rows["state"][:] = self.rows["next_state"]


def split(row, sites):
    """Each site's part of a row, as a view in the site's own shape."""
    parts = np.split(row, np.cumsum([site["size"] for site in sites]))
    return {site["name"]: part.reshape(site["shape"]) for site, part in zip(sites, parts)}


def fill(views, values):
    for name, value in values.items():
        value = np.asarray(value)
        if name not in views or value.shape != views[name].shape or value.dtype.kind not in "biuf":
            shapes = {name: view.shape for name, view in views.items()}
            raise ValueError(f"{name!r} cannot be {value.tolist()}. Give numbers, in these shapes: {shapes}.")
        views[name][...] = value


def main(path):
    experiment = Experiment(path)
    while not experiment.done:
        print(experiment.propose())
        replies = {name: input(f"{name} (blank if missed): ").strip() for name in experiment.measured}
        try:
            experiment.record({n: json.loads(reply) for n, reply in replies.items()} if any(replies.values()) else None)
        except (TypeError, ValueError) as error:
            print(error)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
