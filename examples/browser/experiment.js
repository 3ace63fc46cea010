// One run of a policy from `policy.export`. Designs and outcomes are flat arrays, in the order of the model's sites.

import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

ort.env.wasm.numThreads = 1;

export class Experiment {
  static async open(url) {
    const experiment = new Experiment();
    experiment.session = await ort.InferenceSession.create(url);
    const [state, design, outcome] = experiment.session.inputMetadata.map((input) => Array(input.shape[1]));
    experiment.noOutcome = outcome.fill(NaN);
    // There is no trial to record yet, so this only asks for the first design.
    experiment.last = await experiment.#step(state.fill(0), design.fill(NaN), null);
    return experiment;
  }

  get done() {
    return Boolean(this.last.done.data[0]);
  }

  propose() {
    const design = Array.from(this.last.next_design.data);
    if (design.some(Number.isNaN)) throw new RangeError("The design space has no allowed design left.");
    return design;
  }

  // Records the design that was really shown, and its outcome, or null for a missed trial.
  async record(shown, outcome) {
    const result = await this.#step(this.last.next_state.data, shown, outcome);
    if (!result.accepted.data[0]) {
      throw new RangeError(`Design [${shown}] with outcome [${outcome}] is outside the model's support.`);
    }
    this.last = result;
  }

  #step(state, design, outcome) {
    const { type } = this.session.inputMetadata[0];
    // Anything but a number or a boolean is refused: JavaScript would read null and "" as 0.
    const number = (value) => (["number", "boolean"].includes(typeof value) ? Number(value) : NaN);
    const row = (values) => new ort.Tensor(type, Array.from(values, number), [1, values.length]);
    return this.session.run({
      state: row(state),
      design: row(design),
      outcome: row(outcome === null ? this.noOutcome : outcome),
      missed: new ort.Tensor("bool", [outcome === null], [1, 1]),
    });
  }
}
