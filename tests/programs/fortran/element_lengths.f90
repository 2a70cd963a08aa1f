! Sections, components and updates of strings and polymorphic arrays move whole elements, whose length may change.
module shapes
  type base
    real(8) :: x = 1
  end type
  type, extends(base) :: rich
    real(8) :: y(8) = 2
  end type
  type record
    character(:), allocatable :: title
  end type
contains
  subroutine stamp(text)
    character(:), allocatable :: text
    !$omp target map(tofrom: text)
    text(len(text):) = '!'
    !$omp end target
  end subroutine
end module
program main
  use shapes
  character(:), allocatable :: words(:), text
  character(6), allocatable :: fixed(:)
  class(base), allocatable :: v(:)
  type(record) :: r
  integer :: i, last
  allocate (character(6) :: words(4), fixed(12))
  allocate (rich :: v(10))
  words = 'before'; fixed = 'before'; r%title = 'a long title'
  last = 3
  !$omp target map(tofrom: words(2:last), fixed(2:last), v(2:4), r%title)
  words(3) = 'after!'
  fixed(3) = 'after!'
  v(4)%x = 4
  r%title(8:) = 'TITLE'
  !$omp end target
  if (any(words /= ['before', 'before', 'after!', 'before'])) error stop 'wrong words'
  if (fixed(3) /= 'after!' .or. v(4)%x /= 4 .or. r%title /= 'a long TITLE') error stop 'wrong elements'

  !$omp target enter data map(to: words)
  words = 'gone  '
  !$omp target update from(words)
  !$omp target exit data map(delete: words)
  if (words(4) /= 'before') error stop 'wrong update'

  do i = 1, 40
    text = repeat('.', 2 + i / 10)
    call stamp(text)
    if (text(len(text):) /= '!') error stop 'wrong length'
  end do
end program
