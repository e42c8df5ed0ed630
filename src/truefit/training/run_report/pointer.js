// Shows the values nearest to the pointer. The page is complete without it.
for (const plot of document.querySelectorAll(".plot")) {
  const series = JSON.parse(plot.dataset.readings);
  const [cursor, readout] = [plot.querySelector(".cursor"), plot.querySelector("output")];
  const nearest = (points, across) =>
    points.reduce((best, point) => (Math.abs(point[0] - across) < Math.abs(best[0] - across) ? point : best));

  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const pointed = (100 * (event.clientX - box.left)) / box.width;
    const lines = series.map(({ name, points }) => {
      const [, steps, value] = nearest(points, pointed);
      return `${name} ${value} at ${steps}`;
    });
    const [across] = nearest(series[0].points, pointed);
    readout.textContent = lines.join("\n");
    readout.className = across > 50 ? "left" : "right";
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${across}%`);
    plot.classList.add("pointed");
  });
  plot.addEventListener("pointerleave", () => plot.classList.remove("pointed"));
}
