! An error names the variable and the line, in OpenACC's words.
! flags: -fopenacc
! builds: pie
! exit: 134
! says: "present(pressure)" "`acc enter data`"
! never-says: "target" "map("
program main
  real, allocatable :: pressure(:)
  allocate (pressure(10))
  !$acc parallel present(pressure) ! <- here
  pressure(1) = 0
  !$acc end parallel
end program
