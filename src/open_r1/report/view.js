// What the page shows is kept in its address, so that Back, a reload and a link all give the same view.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter((child) => child !== null));
  return made;
}

const view = {
  hash: location.hash.slice(1),
  listeners: [], // each gets the state, and sets its own controls from it

  // By name. `at` is the part of the page that is in sight.
  get state() {
    const { hash } = this;
    return Object.fromEntries(new URLSearchParams(!hash || hash.includes("=") ? hash : { at: hash }));
  },

  // Change the view in place, as while typing.
  set(changes, write = history.replaceState) {
    const state = Object.entries({ ...this.state, ...changes }).filter(([, value]) => value !== "");
    this.hash = String(new URLSearchParams(state));
    this.show();
    // Last, since a page inside a notebook's frame has no address that it may write to.
    if (location.protocol !== "about:") write.call(history, null, "", `#${this.hash}`);
  },

  // Go to another view, from which Back returns.
  go(changes) {
    this.set(changes, history.pushState);
    if (changes.at) this.scroll();
  },

  show() {
    for (const listener of this.listeners) listener(this.state);
  },

  scroll() {
    byId(this.state.at)?.scrollIntoView();
  },

  start() {
    const nav = document.querySelector("nav");
    new ResizeObserver(() => document.body.style.setProperty("--nav-height", `${nav.offsetHeight}px`)).observe(nav);
    for (const link of nav.querySelectorAll("a")) {
      link.onclick = (event) => (event.preventDefault(), this.go({ at: link.hash.slice(1) }));
    }
    addEventListener("hashchange", () => ((this.hash = location.hash.slice(1)), this.show()));
    this.show();
    if (performance.getEntriesByType("navigation")[0]?.type === "navigate") this.scroll(); // or the browser restores it
  },
};
