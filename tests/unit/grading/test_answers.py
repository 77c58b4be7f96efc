"""Which answers `accuracy` pays, and which completions `format` does."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from open_r1.data.option_lists import option_lines, options_in
from open_r1.grading.arithmetic import value_of
from open_r1.grading.solutions import flaw_of
from open_r1.rewards import (
    accuracy_reward,
    anls_reward,
    boxed_format_reward,
    format_reward,
    grade,
    relaxed_reward,
    vqa_reward,
)
from tests.support.data import SHARED_DATA, needs_shared_data, read_jsonl

# solution: (answers that are right, answers that are wrong)
ANSWERS = {
    "3": (
        '3 | 3. | 3.0 | +3 | 03 | three | Three. | **3** | *3* | $3$ | (3) | "3" | ３ | 3个 | 三 | 三个 | '
        "答案是3 | x = 3 | 1 + 2 = 3 | 6/2 | \\boxed{3} | \\text{3} | 3 cubes | C. 3 | (C) 3 | "
        "There are 3 red cubes. | There are three objects in the 3D scene. | "
        "about 3 | Answer: 3 | The total is\n3 | 2 cubes and 1 ball, so 3 | 3 is the count | \\log_2 8 | "
        "\\sqrt[3]{27} | 3rd | 3 objects, all red",
        "13 | 33 | -3 | 0.3 | 3.1 | thirteen | thirty | three hundred | 3 million | 3万 | 3 or 4 | 4 or 3 | "
        "3 or four | 3, 4 | 3 4 | 1 2 | 2 or 3 | 3-4 | 4-1 | 3 to 4 | 3/4 | x=4 or x=3 | a=1, b=2, c=3 | x != 3 | "
        "x > 3 | ≥3 | 3+ | not 3 | It isn't 3 | more than 3 | at least 3 | 3 or more | 3x | 3xy | 3² | 3π | "
        "√3 | 3 + x | 3 squared | minus 3 | 3 and a half | three quarters | ±3 | \\boxed{1} \\boxed{3} | "
        "3, maybe 4 | 3 cubes and 2 balls | A. 3 B. 4 | the answer is 4 or the answer is 3 | [3, 4] | "
        "square root of 3 | . | ",
    ),
    "1": ("one | One. | There is one cube. | only one | 1.0", "twenty-one | the red one | one hundred | none | 1 or 2"),
    "0": ("0 | zero | -0 | 0.0", "10 | 0.01 | 1e-20"),
    "121": ("one hundred and twenty-one | 11^2 | 11**2 | 1.21e2 | 1.21×10²", "one hundred | 12 1"),
    "1,200": ("1200 | 1{,}200 | 1\\,200 | $1,200.00 | twelve hundred", "1.2 | 1,2 | 1, 200"),
    "40°": (
        "40 | 40.0 | 40º | 40 degrees | 40 deg | 40度 | 40^\\circ | 40^{\\circ} | \\(40^\\circ\\) | "
        "∠1 = 40° | angle 2 is 40 degrees | \\angle ABC = 40° | 90° - 50° = 40° | B. 40° | "
        "The measure of angle 1 is 40°.",
        "140° | 4° | 40.1 | 40° or 140° | 40°30′ | B",
    ),
    "36.5°": ("36°30′ | 36°30' | 73/2", "36°50′ | 36"),
    "27cm^{2}": (
        "27 | 27 cm² | 27cm^2 | 27 \\text{ cm}^2 | 27\\,\\mathrm{cm}^{2} | 27 square units | 27平方厘米",
        "729 | 2 | 27^2",
    ),
    "5cm^2^": ("5 | 5 cm^2", "25"),
    "4.40米": ("4.4 | 4.4m | 4.4 meters | 22/5", "44 | 4"),
    "2√{3}": (
        "2√3 | 2\\sqrt{3} | 2\\sqrt3 | 2sqrt(3) | 2*sqrt(3) | 2 × √3 | √12 | 2√(3) cm | 2√3 ≈ 3.46 | "
        "\\frac{6}{\\sqrt{3}} | The length of AB is $2\\sqrt{3}$ cm. | 2根号3 | 2 times the square root of 3",
        "2 | 3 | 23 | 3.46 | 3√2 | 2√3 + 1 | 2√3 or 2 | 2√3x",
    ),
    "(√{3}+1)小时": ("1 + √3 | √3+1 hours", "√3 | 1 | 2"),
    "\\frac{10√{3}}{3}m": ("10√3/3 | 10/√3 | \\dfrac{10\\sqrt{3}}{3} m", "10√3 | 10/3"),
    "9πcm^{2}": ("9π | 9pi | 9\\pi | 9 * pi | 9π cm² | 9\\pi \\text{ cm}^2", "9 | π | 28.27"),
    "\\frac{1}{4}": (
        "1/4 | 0.25 | .25 | 1:4 | ¼ | \\frac14 | 25% | one quarter | a quarter | 2^{-2}",
        "1 | 4 | 14 | 4:1 | 0.3",
    ),
    "2.5": ("2\\frac{1}{2} | 2 1/2 | 2½ | two and a half | 5/2 | two point five", "2 | 1 | 25 | 2,5 | 21/2"),
    "\\frac{1}{3}": ("1/3 | 0.3333333333333333 | one third", "0.33 | sqrt(1/3) | 1/0"),
    "25%": ("25 | 25 percent | 25\\% | 0.25", "52% | 2.5%"),
    "-5": ("−5 | -5.0 | negative five | －５ | x = -5", "5 | --5"),
    "12345678901234567890": ("12345678901234567890", "12345678901234567891"),
    "3:30": ("3:30 | 03:30 | It is 3:30.", "1:10"),
    "1990-1995": ("1990-1995", "2000-2005 | -5"),
    "2 left": ("2 | 2 left | two left", "2 right | 3 left"),
    "B": (
        "B | b | (B) | B. | B) | **B** | \\text{B} | B. 40° | (B) point A | B: a cube | Option B | "
        "The answer is B. | 答案：B | 选B | I think B is right",
        "A | AB | A, B | A, B, C, D | B or C | (B) or (C) | B. 3\nC. 4 | B, C | not B | Because | 40° | B+1",
    ),
    "A": ("A | A. 8 | The answer is A", "A cube is here | B. A cube | A or B | an"),
    "C. 40°": ("C | C. 40° | 40", "B | B. 40° | 50"),
    "yes": (
        "Yes | YES. | yes! | True | Yes, there is a cube. | The answer is yes",
        "no | yes or no | yes, no | not yes | eyes | yes no",
    ),
    "no": ("No. | No, there is no cube.", "not | no idea | No, yes | on | none"),
    "cylinder": (
        'Cylinder. | a cylinder | **cylinder** | "cylinder" | The shape is a cylinder. | \\text{cylinder}',
        "cylinders and cubes | red cylinder | cube or cylinder | It is not a cylinder | cube, cylinder | cyl",
    ),
    "2 red cubes": ("two red cubes", "2 blue balls | 3 red cubes"),
    "x^2+2x+1": ("(x+1)^2 | (x+1)² | 1 + 2x + x^{2}", "x^2 | x^2+2x | 1"),
    "y=2x+1": ("y = 1 + 2x", "y = 2x | 1"),
    "(3, 4)": ("(3,4) | \\left(3, \\frac{8}{2}\\right)", "(4, 3) | 3 | 4"),
    "x≥2": ("x \\geq 2 | x >= 2 | 2 ≤ x", "x > 2 | 2"),
    "3h+1": ("1+3h", "4"),
    "55": ("55 km/h | 55 kg/m^3 | 55 m/s^2 | 55 N·m | 55 kΩ | 55 mA | $55/kg", "55/h | 55 x/y | 55 m/s or 60 m/s"),
    "15 - 25": ("15-25 | 15 to 25 | 15–25 years", "35 - 45 | -10 | 15 | 25 - 15 | 15 - 26"),
    "3^{50}": ("717897987691852588770249 | 9^{25}", "3^{50}+1 | 3^{50} + \\sqrt{2} | 7.178979876918526e23"),
    "1/3 + 10^{-15}": ("10^{-15} + 1/3", "1/3"),
    "\\frac{1}{200!}": ("1/(200!)", "\\frac{1}{201!} | 0"),
    "4 100": ("4100 | 4,100", "4 | 100"),
    "AC": ("A, C | CA | C and A | (A), (C)", "A | A, B, C | A or C"),
    "CAB": ("C, A, B", "ABC | A, B, C"),
    "2 and 9": ("9, 2 | \\boxed{2} and \\boxed{9}", "2 | 9 | 2, 9, 10"),
    "['mug', 'cup']": ("mug | A cup.", "mug or cup | bowl"),
}


IN_SENTENCES = {
    "3": (
        "There are 3 objects: 2 cubes and 1 sphere. | After removing 2 cubes, 3 objects remain. | "
        "The answer is 3 because there are 2 cubes and 1 ball. | "
        "The answer is 3. Final answer: 3 | $\\boxed{3}$ cubes | 1 + 2 = \\boxed{3}",
        "\\boxed{3} or 4 | 4 or \\boxed{3} | not \\boxed{3} | \\boxed{3}+1 | -\\boxed{3} | "
        "\\boxed{3}\\pi | 2, \\boxed{3} | "
        "x = - 3 | 1 : 3 | 3-α | 3θ | 3∠A | 3-AB | Answer: 2\nAnswer: 3 | 3 or none | "
        "3 is wrong | anything but 3 | 300% | "
        "three tenths | 3千 | 4<answer>3 | There are 5 objects, including 3 cubes. | 3 because I guess, or 4",
    ),
    "1": ("There's one cube. | I count one cube | The answer is one.", "the big red one | one of them"),
    "0": ("None | No objects | There are no red cubes.", "no idea | There is no answer | none or 2"),
    "40°": ("40° (B) | 40^o | 40{}^\\circ | ∠B = 40° because ∠A = 50°.", "∠A = 50° because ∠B = 40°."),
    "1/2": ("1 : 2 | AD:DB = 1 : 2", "2 : 1"),
    "24cm2": ("24 | 24cm2", "242"),
    "2√3": ("So it is 2√3 ≈ 3.46", "2√3 (or 3)"),
    "B": (
        "b) cube | Answer: B\nOption C is too large.",
        "The answer is A. The answer is B | B. Or C is possible | B) or C | B or C/D | B. B, C, D are all possible",
    ),
    "A": ("Option A matches | The answer is A because it is red", "Look at point A. | A 3D render"),
    "yes": (
        "Yes it is | Yes\n\nThe cube is red. | Yes, it is larger, so it would not fit.",
        "The answer is no. The answer is yes",
    ),
    "red": ("Color: red", "Color: blue"),
}


@pytest.mark.parametrize(
    ("solution", "answers"), [*ANSWERS.items(), *IN_SENTENCES.items()], ids=lambda v: v if isinstance(v, str) else ""
)
def test_equal_forms_are_right_and_fragments_lists_and_blanks_are_wrong(solution, answers):
    right, wrong = (listed.split(" | ") for listed in answers)
    paid = [a for a in right + wrong if grade(f"<think>{solution}</think><answer> {a} </answer>", solution).correct]
    assert not set(paid) ^ set(right)
    assert flaw_of(solution) is None and grade(f"<answer>{solution}</answer>", solution).correct


@pytest.mark.parametrize(
    ("completion", "solution", "correct"),
    [
        ("<answer>0</answer>", 0, True),
        ("<answer>3</answer>", 3.0, True),
        ("<answer>3</answer>", ["3"], True),
        ("<answer>yes</answer>", True, True),
        ("<answer>3</answer>", "<think>4</think><answer> 3 </answer>", True),
        ("<answer>3</answer>", "First 2, then \\boxed{3}.", True),
        ("<answer>3</answer><answer>three cubes</answer>", "3", True),
        ("<answer>3</answer><answer>4</answer>", "3", False),
        ("<answer>4</answer><answer>3</answer>", "3", False),
        ("<answer>4</answer> so 3", "3", False),
        ("<think>3</think>", "3", False),
        ("<think>so \\boxed{3}", "3", False),
        ("3 so far</think>", "3", False),
        ("<think>4</think><answer>3", "3", True),
        ("<think>4</think> It is 3.", "3", True),
        (" 7.", "7", True),
        ("There are 3 red cubes in one row.", "3", True),
        ("There are seven cubes in the picture. They are shiny.", "7", True),
        ("There are 7 cubes. They are shiny and they are", "7", True),
        ("I see 2 cubes and 3 balls, so 5 in total.", "5", True),
        ("I see 2 cubes and 3 balls.", "3", False),
        ("It could be 3 or 4.", "4", False),
        ("1, 2, 3, 4", "4", False),
        ("1 2 3 4", "4", False),
        ("Since angle 1 is 35°, angle 2 is 90° - 35° = 55°.", "55°", True),
        ("Since angle 1 is 35°, angle 2 is 90° - 35° = 55°.", "35°", False),
        ("Angle B is half of 110, which is 55 degrees.", "55", False),
        ("Therefore, the measure of angle 2 is 55°.", "55", True),
        ("Thus the area of the 2 triangles is 12.", "12", True),
        ("We get:\n\\[\nBC = \\frac{15}{2} = 7.5\n\\]", "7.5", True),
        ("AB = 6, so the length is 2√3.", "2√{3}", True),
        ("AB = 6, so the length is 2√3.", "3", False),
        ("所以∠A的度数为40°。", "40°", True),
        ("First \\boxed{2}. So it is \\boxed{\\frac{1}{2}}.", "0.5", True),
        ("\\boxed{3} or \\boxed{4}", "4", False),
        ("\\boxed{4}. No, the answer is 5.", "5", False),
        ("\\boxed{4}. No, the answer is 5.", "4", False),
        ("A is too small. The answer is C.", "C", True),
        ("B. 40°", "B", True),
        ("A. 3\nB. 4", "B", False),
        ("Yes, there are 3 cubes.", "yes", True),
        ("It has no corners. So the shape is a sphere.", "sphere", True),
        ("<think><answer>3</answer></think>", "3", False),
        ("<think>Write <answer>3</answer></think><answer>4</answer>", "4", True),
        ("<think>It is 3. <answer>3</answer>", "3", True),
        ("\\boxed{3} or 4", "3", False),
        ("\\boxed{4}\nor\n\\boxed{3}", "3", False),
        ("\\boxed{3}\nActually, I recount: there are 4 objects.", "3", False),
        ("Therefore, angle 2 is 40° since angle 1 is 50°.", "40", True),
        ("There are 5 objects, 3 of which are red.", "3", False),
        ("There are 5 objects:\n- 2 cubes\n- 3 balls", "3", False),
        ("Given that ∠A = 50°, we need to find", "50", False),
        ("### Step 3: Count the", "3", False),
        ("B\n\nThe cube at point A is larger.", "B", True),
        ("<answer>3</answer>", "['3']", True),
        ("There are 3 objects:\n1. A cube\n2. A ball", "2", False),
        ("There are 5 objects. 3 of them are red.", "5", False),
        ("The answer is 3.\n\nExplanation: there are 2 cubes and 1 ball.", "3", True),
        ("The answer is B because A is red.", "B", True),
        ("So it's 40°, not 50°.", "50", False),
        ("It is 2. Or 3.", "3", False),
        ("1\n2\n3", "3", False),
        ("3\nThe count is 4", "3", False),
        ("Answer: four\nAnswer: 3", "3", False),
        ("\\boxed{3} (or 4)", "3", False),
        ("- \\boxed{3}\n- 2 red", "3", True),
        ("", "3", False),
        ("<think>Maybe <answer>3</answer>. Let me check", "3", False),
        ("There are 2 towns with more than 500 people.", "2", True),
        ("There are 2 towns with more than 500 people.", "500", False),
        ("The peak is **12**. The next one is 9.", "9", False),
        ("The peak is **12** or 13.", "12", False),
        ("I see the number 8. The length cannot be found from it.", "8", False),
        ("The answer is (B). Option (A) has a corner.", "B", True),
        ("So $z > 1$ is the condition.", "z > 1", True),
        ("So $z > 1$ is not the condition.", "z > 1", False),
    ],
)
def test_where_the_answer_is_found(completion, solution, correct):
    assert accuracy_reward(completions=[completion], solution=[solution]) == [correct]
    assert accuracy_reward([[{"role": "assistant", "content": completion}]], [solution]) == [correct]


@pytest.mark.parametrize(
    ("options", "solution", "right", "wrong"),
    [
        (
            "green | red | dark red",
            "B",
            "B | red | (B) red | It is red. | The cube looks red to me",
            "A | dark red | green or red | not red | A. red",
        ),
        ("green | red | blue", "red", "B | Red.", "A | C | blue"),
        ("8 cm | 8 m | 9 m", "B", "8 m | B", "8 cm | 8"),
        ("$2 \\sqrt{5}$ | $4$ | $6$", "A", "\\sqrt{20} | The length is 2√5.", "4 | 2"),
        ("20 °C | 25 °C | 35 °C", "C", "35 °C | 35", "20 °C"),
        ("Jar A | Jar B", "B", "Jar B | B", "Jar A | Jar A holds more than Jar B."),
        ("9 | 18 | 18", "18", "B | C | 18", "A | 9"),
        ("B | C | A", "A", "A", "B | C"),
        ("yes | no", "no", "B | No, it is not.", "Yes | yes or no"),
        ("egg | larva | moth", "C, A, B", "CAB", "A, B, C"),
        ("9 | 18 | 18", "B", "B | B. 18", "C | 18 | B. 9 | B. 20"),
        ("plot(x)\nshow() | plot(x)\nsave()", "B", "B | plot(x)\nsave()", "A | plot(x) | plot(x)\nshow()"),
        ("Graph <image> | Graph <image>", "B", "B | Option B", "A | Graph <image>"),
        ("AA | Aa | aa", "Aa", "B | Aa", "AA | aa | A"),
        ("red | blue | Both A and B", "C", "C | C. Both A and B | both A and B", "A | C. red"),
        (
            "pear | plum | fig",
            "A",
            "A | A. pear | The answer is (A).\n\n(B) is too dark. | A, since it is green",
            "A\nB\nC | Answer: A\nB | A. pear\n\nB. plum | Any but A | 不选A | (a) yes, (b) no | The M&A team | "
            "A/B/C | A (plum) | A. Actually B | \\boxed{A} and C | Eliminate option A",
        ),
        ("1 | 2 | 3 | 4", "B, D", "BD | D and B", "B | A, B, D"),
    ],
)
def test_an_option_is_paid_by_its_letter_or_its_text(options, solution, right, wrong):
    answers = [*right.split(" | "), *wrong.split(" | ")]
    paid = [a for a in answers if grade(f"<answer>{a}</answer>", solution, options.split(" | ")).correct]
    assert paid == right.split(" | ")


@given(st.lists(st.text("abAB1. ()", min_size=1, max_size=8).map(str.strip).filter(bool), min_size=2, max_size=6))
def test_options_are_found_in_a_question_as_they_were_written(options):
    assert options_in(f"A. Smith asks: which?\n{option_lines(options)}") == tuple(options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Size? A. 3, 4;B. 4, 3; C. none", ("3, 4", "4, 3", "none")),
        ("A. 1,B. 2,C. 3", ("1", "2", "3")),
        ("A. Point B; B. Point A. It is higher; C. None", ("Point B", "Point A. It is higher", "None")),
        ("哪个？\nA．甲\nB．乙", ("甲", "乙")),
        ("Which?\nA. x\nB. y\nAnswer briefly.", ("x", "y")),
        ("Which?\nA. x\n1\nB. x\n2\n\nAnswer briefly.", ("x\n1", "x\n2")),
    ],
)
def test_options_are_found_with_other_marks_and_on_several_lines(text, options):
    assert options_in(text) == options


def test_a_list_of_options_wins_over_what_the_question_seems_to_list():
    question = ["A. Lee and B. Kim ran. Who won?"]
    assert accuracy_reward(["Kim"], ["A"], question_text=question, option_texts=[["Kim", "Lee"]]) == [1]
    assert accuracy_reward(["Kim"], ["B"], question_text=question, option_texts=[[]]) == [0]


@pytest.mark.parametrize(
    ("question", "solution", "right", "wrong"),
    [
        # Letters that are variables, and letters that are units
        ("A cart of mass $m$ hangs. Find the pull.", "4mg", "4mg | 4 g m | 2mg+2mg", "4 | 4g | 4m"),
        ("How heavy is the pill, in mg?", "4mg", "4 | 4 mg | 0.004 g", "4 g"),
        ("A rod has length L. Find the path.", "3 L", "3L | L+2L", "3"),
        ("A ball of mass m flies 2 s. How far?", "8 \\text{ m}", "8 | 8 m | 800 cm", "8 s"),
        ("Give it in terms of n and m.", "n+2m", "2m+n", "n+2 | n+2M"),
        ("Find the force.", "12N", "12 | 12 N | 12 Newtons | 0.012 kN", "12 J | 12 kN"),
        # Units on both sides
        ("", "30 cm", "0.3 m | 300 mm | 30 centimetres long | 30厘米 | 30 units", "30 m | 30 cm^2 | 30 metres long"),
        ("", "20°C", "68°F | 20 degrees Celsius | 20℃ | 20", "20°F | 20 K"),
        ("", "90°", "\\frac{\\pi}{2} rad | 90 degrees", "90 rad | 90%"),
        ("", "$2", "200 cents | 2 dollars | 2", "2 cents"),
        ("", "36 km/h", "10 m/s | 36 km per hour", "36 m/s"),
        ("", "4 cats", "4 | four cats | 4 black cats", "4 dogs"),
        ("", "20°C", "20 degrees celsius | 20°", "20 dB/m | 0°F"),
        ("", "5 km", "5 KM | 5000 Meters", "5 CM | 5 Meters | 5 分钟"),
        ("", "5 m east", "5 m east | 500 cm east | 5", "5 m west"),
        ("A cart of mass m hangs.", "2.5\\mathrm{mg}", "2.5mg | 5mg/2", "2.5"),
        # An exact value beside a rounded one
        ("", "7.8", "70/9 ≈ 7.8", "7.6 ≈ 7.8 | 70/9"),
        # The question, copied
        ("Evaluate \\binom{6}{2}.", "15", "15", "\\binom{6}{2}"),
        ("Add 26 and 9.", "35", "35 | 26 + 9 = 35", "26 + 9 | 9+26 | 5*7"),
        ("What is 2^6?", "64", "64", "2^6 | 8^2"),
        ("Reduce 12/18.", "2/3", "\\frac{2}{3}", "12/18 | 4/6"),
        ("Work out 1/2 + 1/4.", "3/4", "3/4 | 0.75", "1/2 + 1/4"),
        ("Factor x^2-9.", "(x-3)(x+3)", "(x+3)(x-3)", "x^2-9 | -9+x^2"),
        ("Give 15% as a decimal.", "0.15", ".15", "15%"),
        # Order
        ("Sort 7, 1 and 4.", "1, 4, 7", "1,4,7 | (1, 4, 7)", "7, 1, 4 | 1, 4"),
        ("Give the values of p and q.", "2, 5", "2 and 5", "5, 2"),
        ("Solve the system.", "x=2, y=5", "y=5, x=2 | 2, 5", "5, 2 | x=5, y=2"),
        ("Find all solutions.", "2, 5", "5, 2 | 5 or 2", "5 | 2, 5, 6"),
        ("List all of them, from least to greatest.", "1, 2", "1, 2", "2, 1"),
        ("Find all roots.", "1, 1, 2", "1, 1, 2", "1, 2 | 1, 2, 2"),
        ("What can x be?", "-1, 3", "x=3 or x=-1", "3"),
        ("", "x<0 or x>2", "x>2 or x<0", "x<0 and x>2"),
        ("", "4-x", "-(x-4)", "\\sqrt{(x-4)^2}"),
        ("", "7:00", "07:00 | The time is 7:00", "8:00 | 7"),
        ("Which route is shortest?", "A-B-C", "A-B-C", "A-C-B"),
        # How solutions are written
        ("", "Area $=12.5 \\mathrm{~cm}^{2}$", "12.5 | 12.5 cm² | A = 12.5", "12.5 cm | 12"),
        ("", "2.7183", "e | 2.718282", "2.718 | 2.7184"),
        ("", "0.0833", "1/12", "0.08334"),
        ("", "0.25", "1/4", "0.2501"),
        ("", "(9,120,300)", "(9, 120, 300)", "9120300 | (120, 9, 300)"),
        ("Read the badge.", "042", "042", "42"),
        ("Find the remainder.", "042", "42", "420"),
        ("", "60${}^\\circ $", "60 | 60°", "6"),
        ("", "0.2<OR>a fifth<OR>twenty", "1/5 | twenty", "5 | 0.2 or twenty"),
        ("", "cat<AND>dog", "dog and cat | The pets are cat, dog", "cat | cat, dog, bird | cat or dog"),
        ("", "2*z**4 + 3*z**3", "z^3(2z+3)", "3*z**3 + 4*z**2"),
        ("", "['7.5']", "7.5 | ['7.5']", "7"),
        # math-verify ignores case and primes, and takes I for imaginary
        ("", "I = \\exp(t)", "I = e^t | \\exp(t)", "I = 2\\exp(t)"),
        ("", "\\frac{m}{M}", "m/M", "M/m | 1"),
        ("", "\\frac{d-d'}{d}", "1 - d'/d", "\\frac{d-d'}{d^2} | \\frac{d-d'}{\\log d}"),
    ],
)
def test_the_question_and_the_solution_decide_what_is_equal(question, solution, right, wrong):
    answers = [*right.split(" | "), *wrong.split(" | ")]
    paid = [a for a in answers if grade(f"<answer>{a}</answer>", solution, question=question).correct]
    assert paid == right.split(" | ") and flaw_of(solution) is None


@pytest.mark.parametrize(
    ("completion", "paid"),
    [
        ("Box B is on the cat. Box A only touches its ear.", ""),
        ("So (A) is nearer than (B).", ""),
        ("I cannot see a box A.", ""),
        ("The answer is A. On second thought, the answer is B.", ""),
        ("The cat is inside Box B.", "B"),
        ("Box A holds a dog. Therefore, it is Box B.", "B"),
        ("Box A holds a dog. The answer is B. Box A is too wide.", "B"),
        ("The closest option is:\n\n**B. Box B**", "B"),
    ],
)
def test_prose_is_paid_only_for_one_declared_answer_or_its_only_candidate(completion, paid):
    assert "".join(letter for letter in "AB" if grade(completion, letter, ["Box A", "Box B"]).correct) == paid


@pytest.mark.parametrize("reward", [accuracy_reward, relaxed_reward, anls_reward, vqa_reward])
@pytest.mark.parametrize("form", ["<think>7?</think>Of 9, {} are left.", "<think>7?</think><answer>It is {}.</answer>"])
def test_box_tokens_mark_the_answer(reward, form):
    assert reward([form.format("<|begin_of_box|>4<|end_of_box|>")] * 2, ["4", "9"]) == [1, 0]


def test_the_boxed_format_needs_thinking_and_a_filled_box():
    completions = [
        "a</think>\\boxed{1}",
        "a</think><|begin_of_box|>1<|end_of_box|>",
        "</think>\\boxed{1}",
        "a</think>\\boxed{}",
    ]
    assert boxed_format_reward(["<think>" + text for text in completions]) == [1, 1, 0, 0]


def test_a_number_that_the_question_gave_is_no_second_answer():
    answer = "<answer>In 2019 the farm sold 40 crates.</answer>"
    assert grade(answer, 40, question="How many crates were sold in 2019?").correct
    assert not grade(answer, 2019, question="How many crates were sold in 2019?").correct
    assert not grade(answer, 40).correct


def test_options_are_read_from_their_column_under_another_trainer():
    assert accuracy_reward(["red", "blue"], ["B", "B"], choices=[["blue", "red"]] * 2) == [1, 0]


def test_letters_keep_their_order_where_they_are_no_options():
    assert not grade("<answer>BCA</answer>", "ABC", question="Which angle is right?").correct


units = st.lists(
    st.sampled_from(["m", "°", "°C", "degrees", "celsius", "dB", "/", "^2", "per", "%", "K", "米", "cats"]), max_size=3
)


@given(units, units, st.sampled_from(["0", "5", "10^{400}"]))
def test_any_two_units_get_a_verdict(one, other, amount):
    assert accuracy_reward([f"{amount} {' '.join(one)}"], [f"7 {' '.join(other)}"]) == [0]


def test_exact_arithmetic_is_bounded():
    assert math.isnan(value_of("*".join(["1000!"] * 330)))
    assert math.isnan(value_of("+".join(f"1/{9999 - i}^{{999}}" for i in range(140))))


def test_a_row_without_a_solution_is_not_graded():
    assert accuracy_reward(completions=["None"], solution=[None]) == [None]


@pytest.mark.parametrize(
    "solution",
    [
        "<answer> </answer>",
        "<answer>1</answer><answer>2</answer>",
        "<answer>3",
        "\\frac{1}{",
        "\\frac{1}",
        "$$",
        ["", " "],
        [],
        "a " * 2000,
    ],
)
def test_a_solution_that_cannot_be_graded_has_a_flaw(solution):
    assert flaw_of(solution)


@given(st.integers(-(10**20), 10**20), st.integers(-(10**20), 10**20))
def test_integers_are_right_only_when_equal(answer, other):
    assert accuracy_reward([f"<answer>{answer:,}</answer>"] * 2, [answer, other]) == [1, answer == other]


fragments = "<think> </think> <answer> </answer> \\boxed{ { } ( ) 3 0 . √ π \\frac / ^ - , = ≈ % : one or is A B. \n"
noise = st.lists(st.sampled_from(fragments.split(" ")) | st.just(" ") | st.text(max_size=3), max_size=14).map("".join)


@given(noise, noise)
@settings(max_examples=1000)
def test_any_text_gets_a_verdict_and_a_sound_solution_matches_itself(completion, solution):
    assert {*accuracy_reward([completion], [solution]), *format_reward([completion])} <= {0.0, 1.0}
    if flaw_of(solution) is None and "<" not in solution:
        assert grade(f"<answer>{solution}</answer>", solution).correct


@given(noise)
@settings(max_examples=500)
def test_no_completion_is_paid_for_two_numbers(completion):
    assert sum(accuracy_reward([completion] * 4, ["0", "1", "3", "-3"])) <= 1


@given(noise)
@settings(max_examples=500)
def test_no_completion_is_paid_for_two_options(completion):
    assert sum(grade(completion, letter, ["3", "one", "0.3", "is"]).correct for letter in "ABCD") <= 1


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        ("<think>a</think><answer>b</answer>", 1),
        (" <think>a\nb < c</think>\n\n<answer>\nb\n</answer>\n", 1),
        ("<think>a</think><answer>b</answer> so", 0),
        ("<think>a</think> so <answer>b</answer>", 0),
        ("<think>a</think><answer>b</answer><answer>b</answer>", 0),
        ("<think>a</think><answer>b", 0),
        ("<answer>b</answer>", 0),
        ("<think></think><answer></answer>", 0),
        ("<think>\n</think><answer>b</answer>", 0),
        ("<think>a</think><answer> </answer>", 0),
    ],
)
def test_format(completion, reward):
    assert format_reward(completions=[completion]) == [reward]


@needs_shared_data
@pytest.mark.parametrize(
    ("name", "allowed"),
    [("real_outputs", 0), ("cases", 0), ("slow_cases", 0), ("exploit_cases", 0), ("benchmark_cases", 3)],
)
def test_the_model_labelled_verdicts(name, allowed):
    cases = read_jsonl(SHARED_DATA / "grading" / f"{name}.jsonl")
    columns = {name: [case.get(name) for case in cases] for name in ("solution", "problem", "options")}
    rewards = accuracy_reward([case["completion"] for case in cases], **columns)
    misgraded = [case for case, reward in zip(cases, rewards, strict=True) if reward != case["correct"]]
    assert len(misgraded) <= allowed and all(case["correct"] for case in misgraded), misgraded


@needs_shared_data
def test_the_model_labelled_format_cases():
    cases = read_jsonl(SHARED_DATA / "grading" / "format_cases.jsonl")
    assert format_reward([case["completion"] for case in cases]) == [case["ok"] for case in cases]


@pytest.mark.parametrize(
    ("completion", "correct"),
    [
        ("46 + 2 is a common operation, but", False),
        ("To calculate 50 - 2, we simply", False),
        ("We need to solve the equation 6 × 8 =", False),
        ("(40 + 6) + 2", False),
        ("46 + 2 = 48.", True),
        ("46 + 2 is 48", True),
        ("It is 96/2", True),
    ],
)
def test_untagged_text_that_only_repeats_a_sum_has_not_answered_it(completion, correct):
    assert accuracy_reward([completion], [48]) == [correct]
