// What outlasts a reload: values in this tab's session storage.

export const recall = (name) => JSON.parse(sessionStorage.getItem(`dppserve/${name}`)) ?? undefined;

export const keep = (name, value) => sessionStorage.setItem(`dppserve/${name}`, JSON.stringify(value));
