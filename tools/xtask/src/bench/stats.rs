//! Medians and spread, and how figures are written.

/// Where a few samples lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub median: f64,
    /// Half the distance between the quartiles, as a share of the median. One sample has none.
    pub spread: Option<f64>,
    pub least: f64,
    pub most: f64,
}

impl Summary {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted = Vec::from_iter(values);
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let quartile = |number: usize| {
            let (index, quarters) = (number * last / 4, number * last % 4);
            let step = sorted[last.min(index + 1)] - sorted[index];
            sorted[index] + step * quarters as f64 / 4.0
        };
        Some(Self {
            median: quartile(2),
            spread: (last > 0).then(|| (quartile(3) - quartile(1)) / 2.0 / quartile(2)),
            least: sorted[0],
            most: sorted[last],
        })
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Summary::of(values).map(|summary| summary.median)
}

/// The geometric mean, if there are values and none is missing.
pub fn mean_ratio(ratios: impl IntoIterator<Item = Option<f64>>) -> Option<f64> {
    let ratios: Vec<f64> = ratios.into_iter().collect::<Option<_>>()?;
    let logs: f64 = ratios.iter().map(|ratio| ratio.ln()).sum();
    (!ratios.is_empty()).then(|| (logs / ratios.len() as f64).exp())
}

/// Three digits, or three decimals for what is less than one.
pub fn figure(value: f64) -> String {
    match value {
        ..0.0005 => "0".into(),
        ..0.9995 => format!("{value:.3}"),
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_the_median_nor_the_spread() {
        let summary = Summary::of([11.0, 1000.0, 9.0, 10.0, 8.0]).unwrap();
        assert_eq!((summary.median, summary.spread), (10.0, Some(0.1)));
        assert_eq!((summary.least, summary.most), (8.0, 1000.0));
    }

    #[test]
    fn few_samples_claim_no_more_than_they_show() {
        assert_eq!(Summary::of([]), None);
        assert_eq!(Summary::of([3.0]).unwrap().spread, None);
        let two = Summary::of([1.0, 3.0]).unwrap();
        assert_eq!((two.median, two.spread), (2.0, Some(0.25)));
    }

    #[test]
    fn a_mean_of_ratios_is_geometric_and_needs_them_all() {
        assert!((mean_ratio([Some(0.5), Some(8.0)]).unwrap() - 2.0).abs() < 1e-12);
        assert_eq!(mean_ratio([Some(1.0), None]), None);
        assert_eq!(mean_ratio([]), None);
    }

    #[test]
    fn figures_have_three_digits() {
        let figures = [0.0004, 0.03125, 0.9996, 1.004, 9.999, 12.34, 1234.4].map(figure);
        assert_eq!(
            figures,
            ["0", "0.031", "1.00", "1.00", "10.0", "12.3", "1234"]
        );
    }
}
