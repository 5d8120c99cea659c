"""Reads the graph that a page shows."""

import graphlib
import re

from playwright.sync_api import expect

from tests.browser.lab import Viewer

_READ = """viewport => {
    const all = selector => [...viewport.querySelectorAll(selector)];
    const words = element => [...element.querySelectorAll("text")].map(text => text.textContent);
    return {
        boxes: Object.fromEntries(all(".tl-box").map(
            ({dataset}) => [dataset.key, dataset.nodes.split(" ").map(Number)])),
        modules: all(".tl-box[data-module], .tl-frame-label[data-module]").map(
            element => [Number(element.dataset.module), words(element).join(" ")]),
        edges: all(".tl-edge:not(.tl-gone)").map(({dataset}) => [dataset.from, dataset.to]),
        folded: all(".tl-box").some(box => box.textContent.startsWith("▸")),
    };
}"""


class GraphViewer(Viewer):
    def wait(self):
        expect(self.main.locator(".tl-graph")).to_have_attribute("aria-busy", "false")
        assert self.main.locator(".tl-graph-status").inner_text() == ""

    def choose(self, *names):
        """Tabs inside the view, some of which are named like the views."""
        for name in names:
            self.main.get_by_role("tab", name=name).first.click()

    def stage(self, name):
        self.main.locator(
            ".tl-stage", has=self.root.page.get_by_text(name, exact=True)
        ).first.click()

    def drawn(self):
        self.wait()
        return self.main.locator(".tl-viewport").evaluate(_READ)

    def unfolding(self, levels):
        """What is drawn at first, and after each further level is unfolded."""
        for level in range(levels + 1):
            yield (drawn := self.drawn())
            if level == levels or not drawn["folded"]:
                return
            self.button("Unfold one more level").click()

    def box(self, title):
        heading = self.root.page.locator(".tl-box-title", has_text=re.compile(rf"^(▸ )?{title}$"))
        return self.main.locator(".tl-box", has=heading)

    def hint_of(self, element):
        element.dispatch_event("pointermove", {"bubbles": True})
        return self.main.get_by_role("tooltip")

    def ask(self, first, second):
        for label, query in (("First", first), ("Second", second)):
            box = self.main.get_by_role("searchbox", name=label)
            box.fill(query)
            box.press("Enter")
        return self.inspector.locator(".tl-answer")


def assert_acyclic(edges):
    sorter = graphlib.TopologicalSorter()
    for source, reader in edges:
        sorter.add(reader, source)
    sorter.prepare()
