//! The emulated times as a dot plot in SVG.

use super::catalog::{self, COMPUTE, Config, WORKLOADS};
use super::results::Results;
use super::stats::mean_ratio;

const WIDTH: f64 = 860.0;
/// The edges of the plot.
const LEFT: f64 = 170.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 96.0;
const ROW: f64 = 24.0;

struct Series {
    label: &'static str,
    /// None for the best of ours.
    config: Option<Config>,
    /// A shape around the origin. Shape and colour both differ, for readers who see only one.
    mark: &'static str,
}

/// Later ones are drawn over earlier ones.
const SERIES: [Series; 5] = [
    Series {
        label: "seccomp",
        config: Some(Config::Seccomp),
        mark: r##"<path d="M0-6V6" stroke="#555" stroke-width="2.5"/>"##,
    },
    Series {
        label: "strace",
        config: Some(Config::Strace),
        mark: r##"<path d="M-5 4H5L0-5Z" fill="#e69f00"/>"##,
    },
    Series {
        label: "gVisor (runsc)",
        config: Some(Config::Runsc),
        mark: r##"<path d="M-4-4H4V4H-4Z" fill="#c0392b"/>"##,
    },
    Series {
        label: "vmpl",
        config: Some(Config::Vmpl),
        mark: r##"<circle r="5.5" fill="none" stroke="#0072b2" stroke-width="1.5"/>"##,
    },
    Series {
        label: "vmpl, best configuration",
        config: None,
        mark: r##"<circle r="3.5" fill="#0072b2"/>"##,
    },
];

type Row = (String, [Option<f64>; SERIES.len()]);

/// One for each workload, but one for each group of those that compute.
fn rows(results: &Results) -> Vec<Row> {
    let row = |label: String, names: Vec<&str>| {
        let slowdown = |name: &str, config: Option<Config>| {
            results.slowdown(name, config.or_else(|| results.best(name))?)
        };
        (
            label,
            SERIES
                .each_ref()
                .map(|series| mean_ratio(names.iter().map(|name| slowdown(name, series.config)))),
        )
    };
    let singles = WORKLOADS
        .iter()
        .filter(|workload| !workload.computes() && !["scale", "slice"].contains(&workload.group()));
    let singles = singles.map(|workload| row(workload.name.into(), vec![workload.name]));
    let groups = COMPUTE.map(|group| {
        row(
            group.into(),
            catalog::group(group)
                .map(|workload| workload.name)
                .collect(),
        )
    });
    singles
        .chain(groups)
        .filter(|(_, ratios)| ratios.iter().any(Option::is_some))
        .collect()
}

pub fn draw(results: &Results) -> String {
    let rows = rows(results);
    let ratios = || {
        rows.iter()
            .flat_map(|(_, ratios)| ratios)
            .flatten()
            .copied()
    };
    let least = (ratios().fold(1.0, f64::min) / 1.3).log10();
    let most = (ratios().fold(10.0, f64::max) * 1.3).log10();
    let x = |ratio: f64| LEFT + (RIGHT - LEFT) * (ratio.log10() - least) / (most - least);
    let bottom = TOP + ROW * rows.len() as f64;
    let height = bottom + 34.0;

    let text = |x: f64, y: f64, style: &str, words: &str| {
        format!(r#"<text x="{x:.1}" y="{y:.1}" {style}>{words}</text>"#)
    };
    let mark = |x: f64, y: f64, series: &Series| {
        format!(
            r#"<g transform="translate({x:.1} {y:.1})">{}</g>"#,
            series.mark
        )
    };
    let mut parts = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#222">"##
        ),
        format!(r#"<rect width="{WIDTH}" height="{height}" fill="white"/>"#),
        text(
            20.0,
            28.0,
            r#"font-size="16" font-weight="bold""#,
            "Time against unconfined, in the emulator",
        ),
        text(
            20.0,
            48.0,
            r##"fill="#555""##,
            "Medians on a logarithmic scale; left is faster. This is not hardware.",
        ),
    ];
    let mut left = 26.0;
    for series in &SERIES {
        parts.extend([
            mark(left, 74.0, series),
            text(left + 12.0, 78.5, "", series.label),
        ]);
        left += 44.0 + 7.0 * series.label.len() as f64;
    }
    for index in (0..rows.len()).step_by(2) {
        let (y, width) = (TOP + ROW * index as f64, RIGHT - 20.0);
        parts.push(format!(
            r##"<rect x="20" y="{y}" width="{width}" height="{ROW}" fill="#f3f4f6"/>"##
        ));
    }
    let grid = (-2..6).flat_map(|power| [1.0, 3.0].map(|step| step * 10f64.powi(power)));
    for ratio in grid.filter(|ratio| (least..most).contains(&ratio.log10())) {
        let (x, colour) = (x(ratio), if ratio == 1.0 { "#888" } else { "#d5d8dc" });
        parts.push(format!(
            r#"<path d="M{x:.1} {TOP}V{bottom}" stroke="{colour}"/>"#
        ));
        parts.push(text(
            x,
            bottom + 18.0,
            r#"text-anchor="middle""#,
            &format!("{}×", ratio as f32),
        ));
    }
    for (index, (label, ratios)) in rows.iter().enumerate() {
        let y = TOP + ROW * (index as f64 + 0.5);
        parts.push(text(26.0, y + 4.5, "", label));
        for (series, ratio) in SERIES.iter().zip(ratios) {
            parts.extend(ratio.map(|ratio| mark(x(ratio), y, series)));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_factors_are_equal_distances_inside_the_plot() {
        let mut results = Results::empty();
        let times = [
            (Config::Unconfined, 1.0),
            (Config::Seccomp, 0.5),
            (Config::Strace, 10.0),
            (Config::Runsc, 200.0),
        ];
        for (config, time) in times {
            results.add_times("call::open", config, &[time]);
        }
        let chart = draw(&results);
        let places = chart.split("translate(").skip(1 + SERIES.len());
        let places = Vec::from_iter(
            places.map(|rest| rest.split(' ').next().unwrap().parse::<f64>().unwrap()),
        );
        let [a, b, c] = places[..] else {
            panic!("{chart}")
        };
        assert!(
            LEFT < a && a < b && c < RIGHT && ((b - a) - (c - b)).abs() < 0.2,
            "{places:?}"
        );
    }
}
