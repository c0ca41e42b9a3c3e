$schema: https://cytomine.com/schema-store/tasks/task.v0.json
name: Tumour purity and cellularity
name_short: cellularity
namespace: cytomine_cellularity.predict
version: 0.3.0
description: Finds and classifies nuclei in an H&E slide or annotation, and measures tumour purity and cellularity. For research
  use only.
authors:
- first_name: cytomine-cellularity
  last_name: project
  organization: cytomine-cellularity
  email: your-address@example.org
configuration:
  input_folder: /inputs
  output_folder: /outputs
  image:
    file: /cytomine_cellularity.predict-0.3.0.tar
  resources:
    ram: 4Gi
    cpus: 2
    gpus: 0
    internet: false
inputs:
  image:
    display_name: Image
    description: A whole slide, or an annotation of at most 10,000 pixels a side.
    type: image
    optional: false
  region:
    display_name: Region
    description: The annotation to analyse. By default all tissue. If Image is an annotation, choose the same one here.
    type: geometry
    optional: true
  pixel_size:
    display_name: Pixel size (µm)
    description: The resolution in the image's details, which Cytomine does not pass on. Needed for an annotation. Left empty,
      it is read from the slide's file.
    type: number
    optional: true
  whole_png:
    display_name: The image is a whole PNG file
    description: Tick this only if Image is no annotation, and its file is a PNG. Annotations arrive as PNG too.
    type: boolean
    optional: true
    default: false
  threshold:
    display_name: Adequate purity (%)
    description: The purity that is adequate, as 20 or 20%.
    type: number
    optional: true
    default: 20
  min_tumour_nuclei:
    display_name: Fewest tumour nuclei
    description: With fewer, a sample is inadequate.
    type: integer
    optional: true
    default: 100
  dissection_purity:
    display_name: Purity wanted from dissection (%)
    description: The purity that the outline to dissect must reach. By default 10 points above the threshold.
    type: number
    optional: true
  input_ng:
    display_name: DNA that the assay needs (ng)
    description: The DNA that the assay needs.
    type: number
    optional: true
    default: 50
  most_sections:
    display_name: Most sections to cut
    description: A sample that would need more has not enough DNA.
    type: integer
    optional: true
    default: 10
  section_um:
    display_name: Thickness of sections to scrape (µm)
    description: The thickness of the sections to scrape.
    type: number
    optional: true
    default: 5
  stained_um:
    display_name: Thickness of the H&E section (µm)
    description: The thickness of the section that was scanned.
    type: number
    optional: true
    default: 4
  extraction_efficiency:
    display_name: Extraction efficiency (%)
    description: The share of a section's DNA that your extraction recovers.
    type: number
    optional: true
    default: 25
  max_annotations:
    display_name: Most nuclei to draw on an image
    description: Above this, whole fields spread over the regions are drawn. Scores always count every nucleus.
    type: integer
    optional: true
    default: 1800
outputs:
  purity_percent:
    display_name: Purity (%)
    description: Malignant nuclei over all nuclei. NaN if there are no nuclei.
    type:
      id: number
      nan_allowed: true
  purity_low_percent:
    display_name: Purity, at least (%)
    description: The lower end of the 90% interval.
    type:
      id: number
      nan_allowed: true
  purity_high_percent:
    display_name: Purity, at most (%)
    description: The upper end of the 90% interval.
    type:
      id: number
      nan_allowed: true
  cellularity_percent:
    display_name: Cellularity (%)
    description: The share of the area that malignant cells cover.
    type:
      id: number
      nan_allowed: true
  verdict:
    display_name: Verdict
    description: Adequate, borderline or inadequate for sequencing, or not assessable.
    type: string
  flags:
    display_name: Flags
    description: Every warning by name, since the remarks may be cut short.
    type: string
  remarks:
    display_name: Remarks
    description: Why a score is not to be trusted, and what was analysed at which pixel size.
    type: string
  nuclei_count:
    display_name: Nuclei
    description: All that were found.
    type: integer
  malignant_count:
    display_name: Malignant nuclei
    description: All that were found, drawn or not.
    type: integer
  analysed_mm2:
    display_name: Analysed area (mm²)
    description: Without glass around the tissue, or artefacts.
    type: number
  model_name:
    display_name: Model
    description: The model that was used.
    type: string
  advice:
    display_name: The lab's answer
    description: Whether the sample can go on, and why.
    type: string
  dna:
    display_name: DNA
    description: What a section is expected to yield, and how many sections are needed.
    type: string
  outlines:
    display_name: Outlines
    description: Of malignant nuclei up to the cap, and then of the area to dissect, as closed lines.
    type: geometry
    dependencies:
      derived_from: inputs/image
