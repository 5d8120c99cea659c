/** The parts of Plotly that the viewer draws with. */
import bar from "plotly.js/lib/bar";
import Plotly from "plotly.js/lib/core";

Plotly.register([bar]);

export default Plotly;
