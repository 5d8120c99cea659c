/** The parts of Plotly that the viewer draws with. */
import bar from "plotly.js/lib/bar";
import Plotly from "plotly.js/lib/core";
import treemap from "plotly.js/lib/treemap";

Plotly.register([bar, treemap]);

export default Plotly;
