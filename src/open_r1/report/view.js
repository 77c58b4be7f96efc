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
  nav: document.querySelector("nav"),

  // By name. `at` is the part of the page at the top of the window, which is scrolled `by` so many pixels past it.
  get state() {
    const { hash } = this;
    return Object.fromEntries(new URLSearchParams(!hash || hash.includes("=") ? hash : { at: hash }));
  },

  // The place that is in sight. A part's name holds in a window of another size, where pixels alone would not.
  get place() {
    const past = (part) => Math.round(this.nav.offsetHeight - part.getBoundingClientRect().top);
    const part = [...document.querySelectorAll("section, figure, #filters, .group")].findLast((one) => past(one) >= -24);
    return scrollY && part ? { at: part.id, by: past(part) } : { at: "", by: "" };
  },

  // Change the view in place, as while typing.
  set(changes, write = history.replaceState) {
    const state = Object.entries({ ...this.state, ...this.place, ...changes }).filter(([, value]) => value !== "");
    this.hash = String(new URLSearchParams(state));
    this.show();
    // Last, since a page inside a notebook's frame has no address that it may write to.
    if (location.protocol !== "about:") write.call(history, null, "", `#${this.hash}`);
  },

  // Go to another view, from which Back returns to this one as it stands.
  go(changes) {
    this.set({});
    this.set(changes.at ? { ...changes, by: "" } : changes, history.pushState);
    if (changes.at) this.scroll();
  },

  show() {
    for (const listener of this.listeners) listener(this.state);
  },

  scroll() {
    const { at, by } = this.state;
    const move = () => {
      if (by === undefined) return byId(at) ? byId(at).scrollIntoView() : scrollTo(0, 0);
      scrollBy(0, (byId(at)?.getBoundingClientRect().top ?? 0) - this.nav.offsetHeight + Number(by));
    };
    move();
    // A picture has no height until it is decoded.
    const loading = [...document.images].filter((image) => !image.complete);
    if (loading.length) Promise.allSettled(loading.map((image) => image.decode())).then(move);
  },

  // Under `report --watch`. A reader who is busy with the page is left alone.
  reloadWhenIdle(seconds) {
    let timer;
    const wait = () => {
      clearTimeout(timer);
      timer = setTimeout(() => (getSelection().isCollapsed ? location.reload() : wait()), 1000 * seconds);
    };
    for (const name of ["pointermove", "pointerdown", "keydown", "wheel"]) addEventListener(name, wait);
    wait();
  },

  start() {
    const fitNav = () => document.body.style.setProperty("--nav-height", `${this.nav.offsetHeight}px`);
    new ResizeObserver(fitNav).observe(this.nav);
    for (const link of this.nav.querySelectorAll("a")) {
      link.onclick = (event) => (event.preventDefault(), this.go({ at: link.hash.slice(1) }));
    }
    const open = () => ((this.hash = location.hash.slice(1)), this.show(), this.scroll());
    let resting;
    addEventListener("scroll", () => (clearTimeout(resting), (resting = setTimeout(() => this.set({}), 150))));
    addEventListener("popstate", () => (clearTimeout(resting), open()));
    history.scrollRestoration = "manual";
    fitNav();
    open();
    if (document.body.dataset.reload) this.reloadWhenIdle(Number(document.body.dataset.reload));
  },
};
