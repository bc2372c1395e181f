//! Scenes with the light, the texture and the grain of photographs.

use rand::Rng;

use super::Random;
use super::canvas::{BLACK, Canvas, Colour, Point, Shape, WHITE, lit, mix};
use super::noise::Noise;

const LEAF: Colour = [0.2, 0.42, 0.12];
const WOOD: Colour = [0.5, 0.3, 0.15];

pub(super) fn any_colour(random: &mut Random) -> Colour {
    [(); 3].map(|()| random.random())
}

/// Mountains, a meadow, trees and a house, under clouds.
pub(super) fn landscape(canvas: &mut Canvas, random: &mut Random) {
    let noise = Noise::new(random);
    let horizon = random.random_range(0.5..0.65);
    let haze = mix([0.8, 0.88, 0.95], [1.0, 0.6, 0.3], random.random());
    canvas.map(|place @ [x, y], _| {
        let ridge = horizon - 0.15 + 0.2 * noise.at([x, 0.0], [3.0; 2]);
        if y > horizon {
            lit(LEAF, 1.3 + 0.6 * noise.at(place, [30.0, 50.0]))
        } else if y > ridge {
            let rock = lit([0.4, 0.42, 0.47], 1.0 + 0.6 * noise.at(place, [14.0; 2]));
            mix(rock, WHITE, 12.0 * (horizon - 0.16 - y))
        } else {
            let sky = mix([0.15, 0.4, 0.85], haze, y / horizon);
            mix(sky, WHITE, 2.0 * noise.at(place, [3.0, 9.0]))
        }
    });
    let left = random.random_range(0.1..canvas.width() - 0.4);
    let top = horizon + 0.02;
    let wall = mix(any_colour(random), WHITE, 0.6);
    canvas.fill(Shape::Rectangle([left, top], [0.3, 0.18]), wall);
    let roof = Shape::Peak([left + 0.15, top - 0.12], [0.18, 0.12]);
    canvas.fill(roof, [0.55, 0.15, 0.1]);
    let door = Shape::Rectangle([left + 0.125, top + 0.07], [0.05, 0.11]);
    canvas.fill(door, WOOD);
    for x in [left + 0.03, left + 0.21] {
        let window = Shape::Rectangle([x, top + 0.05], [0.06; 2]);
        canvas.fill(window, [0.1, 0.15, 0.25]);
    }
    for row in 0..4 {
        let size = 0.06 + 0.02 * row as f32;
        let x = random.random_range(0.0..canvas.width());
        let foot = horizon + 0.22 + 0.04 * row as f32;
        let crown = [x, foot - 2.0 * size];
        canvas.fill(Shape::Line([x, foot], crown, 0.12 * size), lit(WOOD, 0.6));
        canvas.paint(Shape::disc(crown, 1.3 * size), 0.0, |place, behind| {
            let leaves = noise.at(place, [45.0; 2]);
            let outwards = (place[0] - crown[0]).hypot(place[1] - crown[1]) / size;
            let cover = 8.0 * (1.0 + 0.5 * leaves - outwards);
            mix(behind, lit(LEAF, 0.8 + leaves), cover)
        });
    }
    photograph(canvas, random);
}

/// Fruit and a cup on a wooden table.
pub(super) fn still_life(canvas: &mut Canvas, random: &mut Random) {
    let noise = Noise::new(random);
    let wall = mix(any_colour(random), WHITE, 0.5);
    canvas.map(|place @ [x, y], _| match y > 0.45 {
        true => lit(WOOD, 1.1 + 0.5 * noise.at(place, [2.0, 45.0])),
        false => lit(wall, 1.0 - 0.3 * x + 0.04 * noise.at(place, [9.0; 2])),
    });
    let left = random.random_range(0.1..0.5);
    canvas.fill(Shape::disc([left + 0.25, 0.45], 0.08), [0.8; 3]);
    canvas.fill(Shape::disc([left + 0.25, 0.45], 0.05), lit(WOOD, 0.8));
    let china = |[x, _]: Point, _| lit(WHITE, 1.0 - 12.0 * (x - left - 0.07).powi(2));
    canvas.paint(Shape::Rectangle([left, 0.32], [0.24, 0.28]), 0.0, china);
    canvas.paint(Shape::Ellipse([left + 0.12, 0.6], [0.12, 0.04]), 0.0, china);
    canvas.fill(Shape::Ellipse([left + 0.12, 0.32], [0.12, 0.04]), WHITE);
    let coffee = Shape::Ellipse([left + 0.12, 0.325], [0.105, 0.03]);
    canvas.fill(coffee, lit(WOOD, 0.4));
    let fruit = [[0.8, 0.08, 0.06], [1.0, 0.55, 0.05], [0.5, 0.75, 0.1]];
    for (row, colour) in fruit.into_iter().enumerate() {
        let radius = random.random_range(0.09..0.14);
        let x = random.random_range(0.1..canvas.width() - 0.1);
        let y = 0.62 + 0.09 * row as f32;
        let shadow = Shape::Ellipse([x + 0.04, y + 0.9 * radius], [radius, 0.3 * radius]);
        canvas.paint(shadow, 0.04, |_, table| lit(table, 0.4));
        canvas.paint(Shape::disc([x, y], radius), 0.0, |place, _| {
            let peel = lit(colour, 1.0 + 0.15 * noise.at(place, [40.0; 2]));
            shiny(peel, [place[0] - x, place[1] - y].map(|it| it / radius))
        });
    }
    photograph(canvas, random);
}

/// A place on a ball of radius 1, whose light comes from the top left.
fn shiny(colour: Colour, [x, y]: Point) -> Colour {
    let from_highlight = (x + 0.35).hypot(y + 0.4);
    let shaded = lit(colour, 1.15 - 0.55 * from_highlight);
    mix(shaded, WHITE, 0.9 - 4.0 * from_highlight)
}

/// A face before a blurred room.
pub(super) fn portrait(canvas: &mut Canvas, random: &mut Random) {
    let noise = Noise::new(random);
    for _ in 0..12 {
        let centre = [random.random_range(0.0..canvas.width()), random.random()];
        let colour = mix(any_colour(random), [0.4; 3], 0.5);
        canvas.paint(Shape::disc(centre, 0.4), 0.2, |_, _| colour);
    }
    let x = canvas.width() / 2.0;
    let skin = mix([0.95, 0.76, 0.65], [0.4, 0.25, 0.17], random.random());
    let hair = lit(WOOD, random.random_range(0.15..1.0));
    let shirt = any_colour(random);
    canvas.paint(Shape::Ellipse([x, 0.4], [0.24, 0.3]), 0.02, |place, _| {
        lit(hair, 1.0 + noise.at(place, [70.0, 5.0]))
    });
    canvas.paint(Shape::Ellipse([x, 1.05], [0.45, 0.3]), 0.0, |place, _| {
        lit(shirt, 0.8 + 0.3 * noise.at(place, [9.0, 3.0]))
    });
    canvas.fill(Shape::Line([x, 0.6], [x, 0.75], 0.075), lit(skin, 0.65));
    canvas.paint(Shape::Ellipse([x, 0.45], [0.18, 0.24]), 0.01, |place, _| {
        let shade = 6.0 * (place[0] - x + 0.04).powi(2) + 2.0 * (place[1] - 0.42).powi(2);
        lit(skin, 1.0 - shade + 0.04 * noise.at(place, [50.0; 2]))
    });
    for eye in [x - 0.075, x + 0.075] {
        let socket = Shape::Ellipse([eye, 0.4], [0.05, 0.03]);
        canvas.paint(socket, 0.03, |_, face| lit(face, 0.7));
        canvas.fill(Shape::Ellipse([eye, 0.41], [0.033, 0.014]), [0.9; 3]);
        canvas.fill(Shape::disc([eye, 0.41], 0.014), lit(hair, 0.5));
        let brow = Shape::Line([eye - 0.035, 0.365], [eye + 0.035, 0.365], 0.006);
        canvas.paint(brow, 0.008, |_, _| hair);
    }
    let nose = Shape::Ellipse([x, 0.52], [0.035, 0.012]);
    canvas.paint(nose, 0.02, |_, face| lit(face, 0.55));
    let lips = Shape::Ellipse([x, 0.59], [0.06, 0.018]);
    canvas.paint(lips, 0.008, |_, face| mix(face, [0.6, 0.15, 0.2], 0.7));
    photograph(canvas, random);
}

/// Lit windows, the moon and stars: a picture that is nearly all black.
pub(super) fn night(canvas: &mut Canvas, random: &mut Random) {
    let noise = Noise::new(random);
    canvas.map(|[_, y], _| mix(BLACK, [0.05, 0.05, 0.15], 2.0 * y - 0.8));
    for _ in 0..200 {
        let centre = [random.random_range(0.0..canvas.width()), random.random()];
        let star = Shape::disc(centre, random.random_range(0.0005..0.003));
        canvas.fill(star, mix(any_colour(random), WHITE, 0.7));
    }
    let moon = Shape::disc([random.random_range(0.2..0.8), 0.2], 0.09);
    canvas.paint(moon, 0.0, |place, _| {
        lit(WHITE, 0.8 + 0.3 * noise.at(place, [20.0; 2]))
    });
    for tower in 0..(canvas.width() / 0.12).ceil() as usize {
        let left = 0.12 * tower as f32;
        let top = random.random_range(0.5..0.85);
        canvas.fill(Shape::Rectangle([left, top], [0.11, 1.0]), [0.03; 3]);
        for window in 0..64 {
            let across = 0.012 + 0.024 * (window % 4) as f32;
            let down = 0.015 + 0.03 * (window / 4) as f32;
            let light = lit([1.0, 0.85, 0.4], random.random::<f32>().powi(2));
            let shape = Shape::Rectangle([left + across, top + down], [0.013, 0.016]);
            canvas.fill(shape, light);
        }
    }
}

/// Shapes of all sizes that hide each other. This is the "dead leaves" model, whose edges and
/// spectrum are those of cluttered photographs.
pub(super) fn clutter(canvas: &mut Canvas, random: &mut Random) {
    const SHAPES: usize = 900;
    let noise = Noise::new(random);
    canvas.map(|_, _| [0.3; 3]);
    for index in 0..SHAPES {
        let size = 0.3 / (1.0 + index as f32 / 2.0).sqrt();
        let [x, y] = [random.random_range(0.0..canvas.width()), random.random()];
        let [dx, dy] = [(); 2].map(|()| size * random.random_range(-2.0..2.0));
        let shape = match index % 3 {
            0 => Shape::Ellipse([x, y], [size, 0.3 * size + 0.5 * dy.abs()]),
            1 => Shape::Rectangle([x - size, y - size], [dx.abs(), dy.abs()]),
            _ => Shape::Line([x, y], [x + dx, y + dy], 0.2 * size),
        };
        let colour = mix(any_colour(random), [random.random(); 3], 0.5);
        let grain = [(); 2].map(|()| random.random_range(2.0..60.0));
        canvas.paint(shape, 0.0, |place, _| {
            lit(colour, 1.0 + 0.5 * noise.at(place, grain))
        });
    }
    photograph(canvas, random);
}

/// A brick wall in shades of grey, with fine detail everywhere.
pub(super) fn bricks(canvas: &mut Canvas, random: &mut Random) {
    let noise = Noise::new(random);
    let courses = random.random_range(10.0..20.0);
    canvas.map(|place @ [x, y], _| {
        let course = y * courses;
        let brick = x * courses / 2.5 + course.floor() / 2.0;
        let is_mortar = course.fract() < 0.14 || brick.fract() < 0.06;
        let shade = match is_mortar {
            true => 0.8,
            false => 0.35 + 0.2 * noise.at([brick.floor(), course.floor()], [1.0; 2]),
        };
        [shade + 0.3 * noise.at(place, [55.0; 2]); 3]
    });
}

/// Adds a lens's dark corners and a sensor's noise.
pub(super) fn photograph(canvas: &mut Canvas, random: &mut Random) {
    let middle = canvas.width() / 2.0;
    canvas.map(|[x, y], colour| {
        let outwards = ((x - middle) / middle).powi(2) + (2.0 * y - 1.0).powi(2);
        let grain = random.random_range(-0.02..0.02);
        lit(colour, 1.0 - 0.12 * outwards).map(|channel| channel + grain)
    });
}
