// Numbers, dates and layers as text.

export const number = (value, digits = 0) =>
  value?.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }) ?? "–";

export const micros = (value) => `${number(value, 1)} µs`;

export const times = (ratio) => (ratio ? `${number(ratio, 2)}×` : "–");

// Swedish dates are ISO's, in the reader's own time zone.
export const when = (seconds) => (seconds ? new Date(seconds * 1000).toLocaleString("sv").slice(0, 16) : "–");

export const layerName = ({ layer, sizes, kernel }) => `${layer.device}, ${sizes} (${kernel})`;

export const shortId = (id) => id.slice(0, 8);
