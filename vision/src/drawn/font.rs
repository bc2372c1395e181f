//! Letters made of straight strokes.

use super::canvas::{Canvas, Colour, Point, Shape};

/// Each character, then its strokes. A stroke is a run of points, each a digit for x (0 to 4) and
/// one for y: 0 at the top of a capital, 2 at the top of a small letter, 6 on the line, 8 below it.
const GLYPHS: &str = "\
a 12324346 441405163645|b 0006 0312324345361605|c 4332120305163645|d 4046 4332120305163645|\
e 04444332120305163645|f 40302126 1232|g 42473818 4332120305163645|h 0006 0312324346|\
i 2226 2020|j 32372818 3030|k 0006 3204 1446|l 2026|m 0206 03122326 23324346|n 0206 0312324346|\
o 123243453616050312|p 0208 0312324345361605|q 4248 4332120305163645|r 1216 13223243|\
s 43321203143445361605|t 20253646 1242|u 0205163645 4246|v 022642|w 0216233642|x 0246 4206|\
y 0226 422718|z 02420646|A 062046 1434|B 06003041423303 3344453606|C 4130100105163645|\
D 06002042442606|E 40000646 0333|F 400006 0333|G 41301001051636454323|H 0006 4046 0343|\
I 2026 1030 1636|J 4045361605|K 0006 400346|L 000646|M 0600244046|N 06004640|\
O 103041453616050110|P 06003041423303|Q 103041453616050110 2447|R 06003041423303 2346|\
S 413010010213334445361605|T 0040 2026|U 000516364540|V 002640|W 0016223640|X 0046 4006|\
Y 002340 2326|Z 00400646|0 103041453616050110|1 112026 1636|2 01103041420646|\
3 01103041423323 334445361605|4 36300444|5 4000033344453606|6 30100105163645443303|7 004016|\
8 13020110304142331304051636454433|9 16364541301001021343|. 2626|, 2617|: 2222 2626|- 1333|\
$ 413010010213334445361605 2027|% 0640 0101 4545|/ 1630";

/// The width of a character, in heights of a capital.
pub(super) const ADVANCE: f32 = 0.8;

/// How text looks.
#[derive(Clone, Copy)]
pub(super) struct Pen {
    /// The height of a capital.
    pub size: f32,
    pub colour: Colour,
}

impl Pen {
    /// Writes one line, whose top left corner is at `start`.
    pub fn write(self, canvas: &mut Canvas, start: Point, text: &str) {
        let step = [0.14 * self.size, self.size / 6.0];
        for (index, character) in text.chars().enumerate() {
            let corner = [start[0] + index as f32 * ADVANCE * self.size, start[1]];
            let place = |digits: &[u8; 2]| {
                [0, 1].map(|axis| corner[axis] + f32::from(digits[axis] - b'0') * step[axis])
            };
            let glyph = GLYPHS.split('|').find_map(|it| it.strip_prefix(character));
            for stroke in glyph.unwrap_or_default().split_whitespace() {
                for ends in stroke.as_bytes().as_chunks().0.windows(2) {
                    let line = Shape::Line(place(&ends[0]), place(&ends[1]), 0.07 * self.size);
                    canvas.fill(line, self.colour);
                }
            }
        }
    }
}
