//! The observers, and one written outside the crate as docs/contributing/observer.md describes.

use ptero_exir::WeightFormat;
use ptero_quantizer::{
    Config, GenericRules, HistogramObserver, MinMaxObserver, Observer, Width, prepare,
};

use crate::models::*;

#[test]
fn min_max_finds_the_extremes_wherever_they_are() {
    let mut random = Random::new(9);
    assert_eq!(MinMaxObserver::default().range(Width::U16, false), None);
    for length in 1..70 {
        let values = random.values(length, 1.0);
        let mut observer = MinMaxObserver::default();
        values.chunks(37).for_each(|chunk| observer.observe(chunk));
        let extreme = |pick: fn(f32, f32) -> f32| values.iter().copied().reduce(pick).unwrap();
        assert_eq!(
            observer.range(Width::U16, false),
            Some((extreme(f32::min), extreme(f32::max)))
        );
    }
}

#[test]
fn a_histogram_clips_an_outlier_at_8_bits_and_keeps_it_at_16() {
    let mut observer = HistogramObserver::default();
    observer.observe(&Random::new(10).values(1 << 20, 1.0));
    observer.observe(&[12.0]);
    for symmetric in [false, true] {
        let (low, high) = observer.range(Width::U8, symmetric).unwrap();
        assert!((3.0..6.0).contains(&high) && low < -1.5, "{low} to {high}");
        assert_eq!(observer.range(Width::U16, symmetric).unwrap().1, 12.0);
    }
}

/// Covers four standard deviations around zero.
#[derive(Default)]
struct DeviationObserver {
    squares: f64,
    count: f64,
}

impl Observer for DeviationObserver {
    fn observe(&mut self, values: &[f32]) {
        self.squares += values.iter().map(|&x| f64::from(x * x)).sum::<f64>();
        self.count += values.len() as f64;
    }

    fn range(&self, _: Width, _: bool) -> Option<(f32, f32)> {
        let reach = 4.0 * (self.squares / self.count).sqrt() as f32;
        (self.count > 0.0).then_some((-reach, reach))
    }
}

#[test]
fn an_observer_from_outside_sets_the_encoding() -> Result<(), Box<dyn std::error::Error>> {
    let graph = transformer(32, 11).unwrap();
    let mut config = Config::new(Width::U16, WeightFormat::PerChannel { bits: 16 });
    config.headroom = 1.0;
    let batches = Random::new(11).batches(4);
    let mut prepared = prepare(&graph, &GenericRules, &config)?;
    prepared.observe_with(|name| name == "head", DeviationObserver::default);
    prepared.calibrate(&batches, &mut ())?;

    let logits = outputs(&graph, &batches);
    let deviation = (logits.iter().map(|x| x * x).sum::<f32>() / logits.len() as f32).sqrt();
    let encoding = element(&prepared.convert().unwrap(), "head")
        .encoding()
        .unwrap();
    assert!((encoding.scale * 65535.0 / deviation - 8.0).abs() < 0.01);
    Ok(())
}
