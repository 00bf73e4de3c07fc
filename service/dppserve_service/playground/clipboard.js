// A button that copies text.

import { html } from "./dom.js";

export function copyButton(id, textOf) {
  const button = html("button", { id, "aria-live": "polite", click: copy }, "Copy");

  // `navigator.clipboard` is kept from pages on plain HTTP, but the copy event works everywhere.
  function copy() {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", textOf());
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    button.textContent = document.execCommand("copy") ? "Copied" : "The browser refused";
    document.removeEventListener("copy", fill);
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }
  return button;
}
