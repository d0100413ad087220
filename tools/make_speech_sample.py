"""Writes the bundled synthetic speech sample with espeak-ng.

Run it from the repository's root: python tools/make_speech_sample.py
"""

import io
import json
import pathlib
import subprocess

import soundfile

FOLDER = pathlib.Path("input_pipeline/samples/speech")
VARIANTS = {"m3": 160, "f2": 175, "m7": 190}  # An espeak-ng voice variant, and words a minute.

# The last sentence of each language goes to the validation split.
SENTENCES = {
    "en": [
        "Good morning.",
        "The kettle is on.",
        "Please leave the window open tonight.",
        "A narrow path runs from the station down to the river.",
        "When the rain had stopped, we carried the chairs back into the garden and ate outside.",
        "The ferry leaves at seven, so pack your bag this evening, set two alarms, "
        "and remember that the bakery on the corner does not open before half past six.",
        "Nobody had wound the clock.",
    ],
    "de": [
        "Vielen Dank.",
        "Der Zug hält heute nicht in Lübeck.",
        "Über der Brücke stand noch lange ein großer, blasser Mond.",
        "Wir müssen früh aufstehen, wenn wir die Kraniche am See beobachten wollen.",
        "Die Äpfel sind schon reif.",
    ],
    "es": [
        "¿Dónde estás?",
        "Mañana compraré pan y naranjas.",
        "El niño dibujó un faro azul junto a la montaña.",
        "Después de cenar caminamos por el puerto hasta que se apagaron todas las luces.",
        "La sopa está caliente.",
    ],
    "ru": [
        "Добрый вечер.",
        "На столе лежит старая карта.",
        "Зимой мы часто ходим на лыжах через лес.",
        "Когда поезд остановился, все пассажиры вышли на платформу и стали смотреть на море.",
        "Чай уже остыл.",
    ],
    "hi": [
        "नमस्ते।",
        "आज बाज़ार बंद है।",
        "बच्चे नदी के किनारे पतंग उड़ा रहे हैं।",
        "बारिश के बाद हम सब छत पर बैठकर चाय पीने लगे।",
        "यह किताब मेरी है।",
    ],
    "el": [
        "Καλημέρα.",
        "Το καράβι φεύγει στις οκτώ.",
        "Στην αυλή μας έχουμε μια μεγάλη λεμονιά.",
        "Το καλοκαίρι περπατάμε κάθε βράδυ μέχρι τον φάρο και γυρίζουμε αργά.",
        "Το νερό είναι κρύο.",
    ],
}


def main():
    """Speaks each sentence in each voice, and lists the clips in a manifest."""
    (FOLDER / "clips").mkdir(parents=True, exist_ok=True)
    lines = []
    for language, sentences in SENTENCES.items():
        for variant, speed in VARIANTS.items():
            for number, text in enumerate(sentences):
                command = ["espeak-ng", "-v", f"{language}+{variant}", "-s", str(speed), "--stdout"]
                wav = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
                samples, rate = soundfile.read(io.BytesIO(wav.stdout))
                path = f"clips/{language}_{variant}_{number}.ogg"
                soundfile.write(FOLDER / path, 0.8 * samples, rate, compression_level=0.9)
                line = {
                    "audio_filepath": path,
                    "duration": round(len(samples) / rate, 5),
                    "text": text,
                    "lang": language,
                    "speaker": f"espeak_{variant}",
                    "split": "validation" if text == sentences[-1] else "train",
                }
                lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    (FOLDER / "manifest.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
