//! Pages, screens and charts: flat colours, sharp edges and text. The words are model-written.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::Random;
use super::canvas::{BLACK, Canvas, Colour, Shape, WHITE, lit, mix};
use super::font::{ADVANCE, Pen};
use super::noise::Noise;
use super::photographs::{any_colour, photograph};

const TITLES: [&str; 6] = [
    "Town Library",
    "Spring Market",
    "Annual Report",
    "Harbour Cafe",
    "Travel Notes",
    "Garden Club",
];
const SENTENCES: [&str; 10] = [
    "The hall opens at 9:30 on Monday.",
    "Please bring your ticket and a warm coat.",
    "Sales rose by 14% in the second quarter.",
    "Members may borrow up to six books.",
    "The next ferry leaves from Pier 3.",
    "Water the young plants twice a week.",
    "A family pass costs $28.50 for the day.",
    "We thank everyone who helped in June.",
    "Questions go to the front desk.",
    "Parking is free after 18:00.",
];
const LABELS: [&str; 8] = [
    "Wi-Fi", "Display", "Sound", "Battery", "Storage", "Privacy", "Messages", "Calendar",
];

fn pick(words: &[&'static str], random: &mut Random) -> &'static str {
    words.choose(random).expect("a list with words")
}

fn pen(size: f32, colour: Colour) -> Pen {
    Pen { size, colour }
}

/// Black text on white, with an empty stretch at its right if the canvas is wide.
pub(super) fn page(canvas: &mut Canvas, random: &mut Random) {
    const MARGIN: f32 = 0.06;
    pen(0.06, BLACK).write(canvas, [MARGIN; 2], pick(&TITLES, random));
    let body = pen(random.random_range(0.018..0.028), BLACK);
    let advance = ADVANCE * body.size;
    let mut place = [MARGIN, 0.2];
    while place[1] < 0.85 {
        for word in pick(&SENTENCES, random).split(' ') {
            if place[0] + advance * word.len() as f32 > 1.0 - MARGIN {
                place = [MARGIN, place[1] + 2.0 * body.size];
            }
            body.write(canvas, place, word);
            place[0] += advance * (word.len() + 1) as f32;
        }
    }
}

/// The settings of an app, in a light or a dark theme.
pub(super) fn app(canvas: &mut Canvas, random: &mut Random) {
    let (paper, ink) = match random.random() {
        true => ([0.96; 3], [0.1; 3]),
        false => ([0.11; 3], [0.92; 3]),
    };
    let accent = lit(any_colour(random), 0.8);
    let right = canvas.width();
    canvas.map(|[_, y], _| if y < 0.13 { accent } else { paper });
    pen(0.05, WHITE).write(canvas, [0.05, 0.04], "Settings");
    pen(0.025, WHITE).write(canvas, [right - 0.25, 0.03], "10:42 87%");
    for (row, label) in LABELS.choose_multiple(random, 6).enumerate() {
        let y = 0.2 + 0.115 * row as f32;
        canvas.fill(Shape::disc([0.08, y], 0.03), any_colour(random));
        pen(0.033, ink).write(canvas, [0.15, y - 0.017], label);
        let is_on: bool = random.random();
        let ends = [[right - 0.15, y], [right - 0.09, y]];
        let track = if is_on { accent } else { [0.6; 3] };
        canvas.fill(Shape::Line(ends[0], ends[1], 0.025), track);
        canvas.fill(Shape::disc(ends[usize::from(is_on)], 0.02), WHITE);
        let rule = Shape::Line([0.15, y + 0.057], [right, y + 0.057], 0.001);
        canvas.fill(rule, mix(paper, ink, 0.25));
    }
    canvas.fill(Shape::Line([0.1, 0.92], [0.3, 0.92], 0.04), accent);
    pen(0.033, WHITE).write(canvas, [0.15, 0.903], "Save");
}

/// Bars and a line, with axes and labels.
pub(super) fn chart(canvas: &mut Canvas, random: &mut Random) {
    const BASE: f32 = 0.86;
    let label = pen(0.025, BLACK);
    pen(0.045, BLACK).write(canvas, [0.15, 0.05], "Visitors by month");
    for step in 0..=5 {
        let y = BASE - 0.14 * step as f32;
        let rule = Shape::Line([0.12, y], [canvas.width() - 0.04, y], 0.001);
        canvas.fill(rule, if step == 0 { BLACK } else { [0.8; 3] });
        label.write(canvas, [0.04, y - 0.012], &(20 * step).to_string());
    }
    let colour = lit(any_colour(random), 0.85);
    let mut last = None;
    for (index, month) in ["Jan", "Feb", "Mar", "Apr", "May"].iter().enumerate() {
        let x = 0.16 + 0.16 * index as f32;
        let height = random.random_range(0.1..0.6);
        canvas.fill(Shape::Rectangle([x, BASE - height], [0.11, height]), colour);
        label.write(canvas, [x + 0.025, BASE + 0.03], month);
        let point = [x + 0.055, BASE - height - random.random_range(0.03..0.1)];
        let from = last.replace(point).unwrap_or(point);
        canvas.fill(Shape::Line(from, point, 0.004), [0.9, 0.2, 0.1]);
    }
}

/// A photograph of a sign on a wall.
pub(super) fn sign(canvas: &mut Canvas, random: &mut Random) {
    let noise = Noise::new(random);
    let wall = mix(any_colour(random), [0.6; 3], 0.7);
    canvas.map(|place, _| lit(wall, 1.0 + 0.4 * noise.at(place, [12.0; 2])));
    let shadow = Shape::Rectangle([0.1, 0.28], [0.85, 0.45]);
    canvas.paint(shadow, 0.04, |_, behind| lit(behind, 0.4));
    canvas.fill(Shape::Rectangle([0.07, 0.25], [0.85, 0.45]), WHITE);
    let board = Shape::Rectangle([0.085, 0.265], [0.82, 0.42]);
    canvas.fill(board, lit(any_colour(random), 0.5));
    pen(0.07, WHITE).write(canvas, [0.13, 0.33], pick(&TITLES, random));
    let hours = format!("OPEN {}-21", random.random_range(6..10));
    pen(0.1, [1.0, 0.85, 0.2]).write(canvas, [0.13, 0.5], &hours);
    photograph(canvas, random);
}
