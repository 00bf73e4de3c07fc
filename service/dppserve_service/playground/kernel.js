// Choosing the kernel and its bandwidth. The slider runs in octaves about the first bandwidth that the server reports.

import { choice, framed } from "./controls.js";
import { html } from "./dom.js";
import { number, rounded } from "./format.js";

const TYPES = {
  auto: "Automatic",
  gaussian: "Gaussian",
  laplacian: "Laplacian",
  matern32: "Matérn 3/2",
  cosine: "Cosine",
};

export function kernelControls(settings, source) {
  if (source.kind !== "features") return [];
  const forget = () => Object.assign(settings.values, { bandwidth: undefined, middle: undefined });
  if (!("type" in settings.values))
    Object.assign(settings.values, { bandwidth: source.bandwidth, middle: source.bandwidth });
  const type = choice(settings, "type", "Kernel", TYPES);
  type.addEventListener("change", forget, { capture: true });

  const input = html("input", {
    id: "bandwidth",
    type: "range",
    min: -4,
    max: 2,
    step: 0.125,
    input: () => settings.set("bandwidth", rounded(settings.values.middle * 2 ** input.valueAsNumber)),
  });
  const output = html("output", { for: "bandwidth", "aria-hidden": true });
  const useDefault = () => {
    forget();
    settings.set("bandwidth", undefined);
  };
  const reset = html("button", { class: "quiet", title: "Let the server choose", click: useDefault }, "auto");
  settings.watch(({ bandwidth, middle }) => {
    const shown = bandwidth ?? middle;
    input.disabled = !middle;
    input.value = middle ? Math.log2(shown / middle) : 0;
    output.textContent = shown ? number(shown) : "none";
    input.setAttribute("aria-valuetext", output.textContent);
  });
  return [framed(input, "Bandwidth", "Items closer than this count as alike.", reset, output), type];
}

/** The request's `kernel`. */
export const kernelOf = ({ source, values }) =>
  source.kind === "features" ? { type: values.type, bandwidth: values.bandwidth } : undefined;

/** Put the slider on the bandwidth that the server chose, if it was left to choose. */
export function learnBandwidth({ settings, values }, answer) {
  if (values.bandwidth === undefined) settings.learn("middle", answer.kernel?.bandwidth);
}
