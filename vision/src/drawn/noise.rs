//! Noise with detail at every scale, as clouds, rock and cloth have.

use rand::Rng;

use super::canvas::Point;

/// The noise repeats after so many cells.
const PERIOD: usize = 64;
const OCTAVES: i32 = 5;

pub(super) struct Noise(Vec<f32>);

impl Noise {
    pub fn new(random: &mut impl Rng) -> Self {
        let cells = 0..PERIOD * PERIOD;
        Self(cells.map(|_| random.random_range(-1.0..1.0)).collect())
    }

    /// A value of about -1 to 1, whose coarsest detail comes `frequency` times in a unit of each axis.
    pub fn at(&self, [x, y]: Point, frequency: [f32; 2]) -> f32 {
        let octave = |number| {
            let zoom = 2.1_f32.powi(number);
            let place = [x * frequency[0] * zoom, y * frequency[1] * zoom];
            self.smooth(place) * 0.6_f32.powi(number + 1)
        };
        (0..OCTAVES).map(octave).sum()
    }

    fn smooth(&self, place: Point) -> f32 {
        let [column, row] = place.map(|it| it.abs() as usize);
        let [right, down] = place.map(|it| {
            let share = it.abs().fract();
            share * share * (3.0 - 2.0 * share)
        });
        let along = |row: usize| {
            let [a, b] = [column, column + 1].map(|it| self.0[row % PERIOD * PERIOD + it % PERIOD]);
            a + right * (b - a)
        };
        along(row) + down * (along(row + 1) - along(row))
    }
}
